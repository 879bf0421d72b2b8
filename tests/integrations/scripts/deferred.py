"""A Trainer whose model is loaded as usual, or is built on the meta device."""

import tiny
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)


def main(base, meta):
    if meta:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))
    else:
        model = AutoModelForCausalLM.from_pretrained(base)
    tokenizer = tiny.tokenizer()
    rows = [tokenizer(text) for text in tiny.texts(40)]
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "save_strategy": "epoch"}
    trainer = Trainer(
        model,
        TrainingArguments(**tiny.arguments(**options)),
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        rows[:30],
        rows[30:],
    )
    trainer.train()
    trainer.save_model("final")
    return tiny.result_of(trainer)
