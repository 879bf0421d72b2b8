"""TRL's `DPOTrainer`, whose collator makes two rows of each sample."""

import tiny
from datasets import Dataset
from trl import DPOConfig, DPOTrainer


def main(**options):
    names = "prompt", "chosen", "rejected"
    columns = {name: [f" {text} " for text in tiny.texts(40, n)] for n, name in enumerate(names)}
    trainer = DPOTrainer(
        tiny.llama(),
        tiny.llama(),
        DPOConfig(**tiny.arguments(**options)),
        train_dataset=Dataset.from_dict(columns),
        processing_class=tiny.tokenizer(),
    )
    trainer.train()
    return tiny.result_of(trainer)
