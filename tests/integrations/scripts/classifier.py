"""A subclass of the Trainer with class weights, metrics, early stopping and the best model."""

import tiny
import torch
import torch.nn.functional as F
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    EarlyStoppingCallback,
    Trainer,
    TrainingArguments,
)


class Weighted(Trainer):
    couples = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 3.0, 0.5]).double())
        if self.couples:
            loss = loss + (outputs.logits @ outputs.logits.T).logsumexp(1).mean()
        return (loss, outputs) if return_outputs else loss


def metrics(prediction):
    logits, labels = prediction
    return {"accuracy": (logits.argmax(1) == labels).mean(), "last": logits[-1, 0]}


def main(couples=False, **options):
    tokenizer = tiny.tokenizer()
    rows = [tokenizer(text) | {"label": len(text) % 3} for text in tiny.texts(60)]
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=23,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_labels=3,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    best = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 3, "save_steps": 3}
    best |= {"load_best_model_at_end": True, "num_train_epochs": 6, "adam_epsilon": 1e-6}
    trainer = Weighted(
        BertForSequenceClassification(config).double(),
        TrainingArguments(**tiny.arguments(**best | options)),
        train_dataset=rows[:46],
        eval_dataset=rows[46:],
        processing_class=tokenizer,
        compute_metrics=metrics,
        callbacks=[EarlyStoppingCallback(4, early_stopping_threshold=1.0)],
    )
    trainer.couples = couples
    trainer.train()
    assert trainer.state.global_step < trainer.state.max_steps
    return tiny.result_of(trainer)
