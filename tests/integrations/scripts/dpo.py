"""TRL's `DPOTrainer`, whose collator makes two rows of each sample."""

import tiny
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer


def main(kto=False, **options):
    names = "prompt", "chosen", "rejected"
    columns = {name: [f" {text} " for text in tiny.texts(40, n)] for n, name in enumerate(names)}
    kind, config = (KTOTrainer, KTOConfig) if kto else (DPOTrainer, DPOConfig)
    trainer = kind(
        tiny.llama(),
        tiny.llama(),
        config(**tiny.arguments(**options)),
        train_dataset=Dataset.from_dict(columns),
        processing_class=tiny.tokenizer(),
    )
    trainer.train()
    return tiny.result_of(trainer)
