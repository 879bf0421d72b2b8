"""A loop on Accelerate, as its own examples write it."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main(accumulation=2, batch_size=12, scaled=False, prepares_loader=True, counts=False, every=0):
    accelerator = Accelerator(gradient_accumulation_steps=accumulation, cpu=True)
    if scaled:  # Accelerate makes one only for a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    torch.manual_seed(0)
    x = torch.randn(100, 4, dtype=torch.float64)
    rows = list(TensorDataset(x, x[:, :3].argmax(1)))
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    loader, held_out = DataLoader(rows[:80], batch_size, shuffle=True), DataLoader(rows[80:], 6)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if prepares_loader:
        loader, held_out = accelerator.prepare(loader, held_out)
    updates, scores = 0, [sum(len(labels) for _, labels in loader) if counts else 0]

    def evaluate():
        model.eval()
        with torch.no_grad():
            outputs = [accelerator.gather_for_metrics(model(inputs)) for inputs, _ in held_out]
        model.train()
        return torch.cat(outputs)

    for _ in range(3):
        model.train()
        for inputs, labels in loader:
            with accelerator.accumulate(model):
                loss = F.cross_entropy(model(inputs), labels)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.3)
                    updates += 1
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            logged = accelerator.reduce(loss.detach(), "mean")
            if every and not updates % every:
                scores.append(evaluate())
    scores.append(evaluate())
    accelerator.wait_for_everyone()
    accelerator.save_model(model, "final")
    return {"weights": model.state_dict(), "rest": [updates, logged, scores]}
