"""TRL's `SFTTrainer` with LoRA, which also has gradient checkpointing by default."""

import tiny
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer


def main(**options):
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch"} | options
    trainer = SFTTrainer(
        tiny.llama(),
        SFTConfig(**tiny.arguments(**options)),
        train_dataset=Dataset.from_dict({"text": tiny.texts(70)}),
        eval_dataset=Dataset.from_dict({"text": tiny.texts(10, seed=1)}),
        processing_class=tiny.tokenizer(),
        peft_config=LoraConfig(r=2, task_type="CAUSAL_LM"),
    )
    trainer.train()
    return tiny.result_of(trainer)
