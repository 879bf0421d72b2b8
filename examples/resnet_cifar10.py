"""Train a ResNet-18 on CIFAR-10, and save the average of its weights that validates best.

    paceline run -n 4 --stagger --out runs/resnet --resume examples/resnet_cifar10.py

Without --data it downloads CIFAR-10, and --stagger lets one worker do that for all.
"""

import argparse
import copy
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset

import paceline
from paceline.recipes.cifar10 import load_data
from paceline.recipes.errors import exit_on_error

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("--data", type=Path, help="the binary version, or {train,test}/CLASS/ images")
parser.add_argument("--save", type=Path, default="resnet18.safetensors")
parser.add_argument("--epochs", type=int, default=50)
parser.add_argument("--batch-size", type=int, default=128, help="of all workers together")
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--ema", type=float, default=0.99, help="the average's decay at each step")
parser.add_argument("--width", type=int, default=64, help="the first layer's channels")
parser.add_argument("--loaders", type=int, default=2, help="loader processes for each worker")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


class Augmented(Dataset):
    """Shifted by up to four pixels, and mirrored half of the time."""

    def __init__(self, images: Dataset, indices: Tensor) -> None:
        self.images, self.indices = images, indices.tolist()

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, label = self.images[self.indices[index]]
        top, left = torch.randint(9, (2,)).tolist()
        image = F.pad(image, (4, 4, 4, 4))[:, top : top + 32, left : left + 32]
        return image.flip(2) if torch.rand(()) < 0.5 else image, label


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3)
        self.skip = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))


def resnet18(width: int) -> nn.Module:
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    blocks = [Block(*pair) for pair in pairwise(widths)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)]
    return nn.Sequential(convolution(3, width, 3), nn.ReLU(), *blocks, *head)


@torch.no_grad()
def accuracy(network: nn.Module, images: Dataset, indices: Tensor) -> float:
    network.eval()
    batches = (images[part] for part in indices.split(256))
    correct = sum(int((network(x.to(device)).argmax(1).cpu() == y).sum()) for x, y in batches)
    return correct / len(indices)


torch.manual_seed(args.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"

with exit_on_error():
    images, test_images = load_data(args.data)
held, trained = torch.randperm(len(images)).tensor_split([len(images) // 10])
loader = DataLoader(
    Augmented(images, trained),
    args.batch_size,
    shuffle=True,
    drop_last=True,
    num_workers=args.loaders,
    persistent_workers=args.loaders > 0,
    # Python 3.14's default would run this script again in each loader process.
    multiprocessing_context="fork" if args.loaders else None,
    pin_memory=device == "cuda",
)

model = resnet18(args.width).to(device)
optimizer = torch.optim.SGD(model.parameters(), args.lr, 0.9, weight_decay=5e-4, nesterov=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(args.ema), use_buffers=True)
best = {"accuracy": -1.0}  # with its weights: the file alone could be ahead of a checkpoint


def save_best() -> None:
    args.save.parent.mkdir(parents=True, exist_ok=True)
    draft = args.save.with_name(f"{args.save.name}.partial")
    save_file(best["weights"], draft, {"epoch": str(best["epoch"])})
    draft.replace(args.save)


keep = {"scheduler": scheduler, "ema": ema, "best": best}
run = paceline.join(model, optimizer, keep=keep)
for epoch in run.epochs(args.epochs):
    for x, y in run.batches(loader):
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ema.update_parameters(model)
    if run.is_main:
        score = accuracy(ema, images, held)
        print(
            f"epoch {epoch + 1}  rate {scheduler.get_last_lr()[0]:.4f}  "
            f"loss {run.metrics['loss']:.4f}  validation accuracy {score:.2%}"
        )
        if score > best["accuracy"]:
            weights = copy.deepcopy(ema.module.state_dict())
            best.update(accuracy=score, epoch=epoch + 1, weights=weights)
            save_best()
    scheduler.step()

if run.is_main:
    save_best()
    model.load_state_dict(best["weights"])
    score = accuracy(model, test_images, torch.arange(len(test_images)))
    print(f"the best is of epoch {best['epoch']}, in {args.save}: test accuracy {score:.2%}")
