"""An optimizer that moves the weights to validate, here in the middle of an epoch."""

import torch
import torch.nn.functional as F
from own_loop.scripts.common import EPOCHS, batches, mlp, points


class ScheduleFree(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.3, "count": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        for p in group["params"]:
            z = self.state[p].setdefault("z", p.clone())
            p.lerp_(z, 1 / group["count"])
            p.add_(p.grad, alpha=group["lr"] * (0.9 * (1 - 1 / group["count"]) - 1))
            z.sub_(p.grad, alpha=group["lr"])

    @torch.no_grad()
    def use_average(self, on):
        for p, state in self.state.items():
            p.lerp_(state["z"], 1 - 1 / 0.9 if on else 0.1)


model, loader, held_out = mlp(), batches(), points(40).tensors
optimizer = ScheduleFree(model.parameters())
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
    optimizer, factor=0.5, patience=0, threshold=0.1
)
# join model, optimizer
for _ in range(EPOCHS):
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if optimizer.param_groups[0]["count"] % 4 == 0:
            optimizer.use_average(True)
            plateau.step(F.cross_entropy(model.eval()(held_out[0]), held_out[1]).item())
            optimizer.use_average(False)
            model.train()
assert optimizer.param_groups[0]["lr"] < 0.3
result = model.state_dict()
