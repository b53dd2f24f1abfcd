"""Trains a small CNN on scikit-learn's digits with each optimizer. `make demo` runs it."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

from adacn_cuda import AdaCN, AdaCubic

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
EPOCHS, BATCH, HELD_OUT = 15, 64, 389


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def train(name: str, make: Callable[..., torch.optim.Optimizer], x: Tensor, y: Tensor) -> str:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(32 * 16, 10)),
    ).to(DEVICE)
    optimizer = make(model.parameters())

    def loss(batch: Tensor) -> Tensor:
        return F.cross_entropy(model(x[batch]), y[batch])

    graphed = optimizer.graphed(loss) if isinstance(optimizer, AdaCubic) else None
    whole, own = [], []
    for _ in tqdm(range(EPOCHS), desc=f"{name:12}", unit="epoch"):
        for batch in (HELD_OUT + torch.randperm(len(x) - HELD_OUT, device=DEVICE)).split(BATCH):
            start = now()
            if graphed:
                graphed(batch)
            else:
                optimizer.zero_grad()
                loss(batch).backward()
                middle = now()
                optimizer.step()
                own.append(now() - middle)
            whole.append(now() - start)

    accuracy = (model.eval()(x[:HELD_OUT]).argmax(1) == y[:HELD_OUT]).float().mean().item()
    step = f"{statistics.median(own) * 1e3:.3f} ms" if own else "-"
    backend = getattr(optimizer, "backend", "torch")
    return (
        f"{name:14}{backend:10}{accuracy:9.1%}{step:>19}{statistics.median(whole) * 1e3:14.2f} ms"
    )


def main() -> None:
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    x = torch.tensor(digits.images / 8 - 1, dtype=torch.float32)[order, None].to(DEVICE)
    y = torch.tensor(digits.target)[order].to(DEVICE)
    rows = [
        train("fused AdamW", lambda params: torch.optim.AdamW(params, lr=3e-3, fused=True), x, y),
        train("AdaCN", AdaCN, x, y),
        train("AdaCubic", AdaCubic, x, y),
    ]
    print(f"\non {DEVICE.type:11}backend    accuracy   optimizer.step()    training step")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
