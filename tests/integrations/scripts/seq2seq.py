"""`Seq2SeqTrainer`, with a mean over tokens, and generation in its evaluation."""

import tiny
import torch
from transformers import (
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
)


def main(**options):
    tokenizer = tiny.tokenizer()
    pairs = zip(tiny.texts(50), tiny.texts(50, seed=1), strict=True)
    rows = [tokenizer(text, text_target=target) for text, target in pairs]
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=23, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    model = T5ForConditionalGeneration(config).double()
    generates = {
        "predict_with_generate": True,
        "generation_max_length": 4,
        "eval_strategy": "epoch",
    }
    trainer = Seq2SeqTrainer(
        model,
        Seq2SeqTrainingArguments(**tiny.arguments(**generates | options)),
        DataCollatorForSeq2Seq(tokenizer, model),
        rows[:40],
        rows[40:],
        compute_metrics=lambda prediction: {"sum": prediction.predictions.sum()},
    )
    trainer.train()
    return tiny.result_of(trainer)
