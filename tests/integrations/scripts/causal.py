"""A language model under the Trainer: a loss that is a sum over the tokens of a whole step."""

import tiny
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments


def main(stream=False, callbacks=(), resume=None, dtype=None, **options):
    tokenizer = tiny.tokenizer()
    rows = [tokenizer(text) for text in tiny.texts(70)]
    if stream:
        from datasets import Dataset

        rows = Dataset.from_list([dict(row) for row in rows]).to_iterable_dataset()
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch"} | options
    trainer = Trainer(
        tiny.llama().to(dtype),
        TrainingArguments(**tiny.arguments(**options)),
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        rows,
        [tokenizer(text) for text in tiny.texts(11, seed=1)],
        callbacks=[make() for make in callbacks],
    )
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model("final")
    return tiny.result_of(trainer)
