"""Fine-tune SmolLM2 with LoRA and TRL's SFTTrainer. Nothing in the script is for paceline.

    paceline run -n 3 --out runs/notes --resume examples/sft_lora.py notes.jsonl

DATA is a CSV, TSV or JSON lines file, plain text with a sample in each paragraph, or a folder.
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from text_files import read_texts
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("data", type=Path, metavar="DATA")
parser.add_argument("--text-column", default="text")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="or a folder")
parser.add_argument("--save", default="adapter", help="a folder for the result")
parser.add_argument("--epochs", type=float, default=1)
parser.add_argument("--steps", type=int, default=-1, help="in place of --epochs")
parser.add_argument("--batch-size", type=int, default=4, help="the most rows in memory at once")
parser.add_argument("--accumulate", type=int, default=6, help="batches in a step, of all workers")
parser.add_argument("--lr", type=float, default=5e-4)
parser.add_argument("--rank", type=int, default=8)
parser.add_argument("--length", type=int, default=512, help="tokens, after which a text is cut off")
parser.add_argument("--holdout", type=float, default=0.05, help="the fraction kept for validation")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

set_seed(args.seed)
texts = Dataset.from_dict({"text": read_texts(args.data, args.text_column)})
if len(texts) < 2:
    parser.error(f"{args.data} has one sample. Put a blank line between the samples of plain text")
parts = texts.train_test_split(args.holdout, seed=args.seed)
on_gpu = torch.cuda.is_available()

trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
    SFTConfig(
        output_dir=args.save,
        num_train_epochs=args.epochs,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=args.accumulate,
        learning_rate=args.lr,
        max_length=args.length,
        eval_strategy="epoch",
        save_strategy="no",
        bf16=on_gpu and torch.cuda.is_bf16_supported(),
        gradient_checkpointing=on_gpu,
        use_cpu=not on_gpu,
        seed=args.seed,
    ),
    train_dataset=parts["train"],
    eval_dataset=parts["test"],
    processing_class=AutoTokenizer.from_pretrained(args.model),
    peft_config=LoraConfig(r=args.rank, lora_alpha=2 * args.rank, task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
