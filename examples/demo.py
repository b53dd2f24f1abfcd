"""Trains a small CNN on scikit-learn's digits with each optimizer. `make demo` runs it."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

from adacn_cuda import AdaCN, AdaCubic

BATCH, HELD_OUT = 64, 389


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def batches(x: Tensor) -> Iterator[Tensor]:
    while True:
        yield from (HELD_OUT + torch.randperm(len(x) - HELD_OUT, device=x.device)).split(BATCH)


def train(
    name: str, make: Callable[..., torch.optim.Optimizer], x: Tensor, y: Tensor, steps: int
) -> float:
    """Prints a line of the table, and returns the accuracy on the digits held out."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(32 * 16, 10)),
    ).to(x.device)
    optimizer = make(model.parameters())

    def loss(batch: Tensor) -> Tensor:
        return F.cross_entropy(model(x[batch]), y[batch])

    graphed = optimizer.graphed(loss) if isinstance(optimizer, AdaCubic) else None
    whole, own = [], []
    for batch in tqdm(islice(batches(x), steps), name, steps, leave=False, disable=None):
        start = now(x.device)
        if graphed:
            graphed(batch)
        else:
            optimizer.zero_grad()
            loss(batch).backward()
            middle = now(x.device)
            optimizer.step()
            own.append(now(x.device) - middle)
        whole.append(now(x.device) - start)

    accuracy = (model.eval()(x[:HELD_OUT]).argmax(1) == y[:HELD_OUT]).float().mean().item()
    step = f"{statistics.median(own) * 1e3:.3f} ms" if own else "-"
    backend = getattr(optimizer, "backend", "torch")
    print(
        f"{name:14}{backend:10}{accuracy:9.1%}{step:>19}{statistics.median(whole) * 1e3:14.2f} ms"
    )
    return accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", default="auto", help="`python -m adacn_cuda` lists them")
    parser.add_argument("--steps", type=int, default=330, help="default: 330, or 15 epochs")
    parser.add_argument("--expect", type=float, default=0, help="fail below this accuracy, in %%")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    x = torch.tensor(digits.images / 8 - 1, dtype=torch.float32)[order, None].to(args.device)
    y = torch.tensor(digits.target)[order].to(args.device)
    optimizers: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "fused AdamW": partial(torch.optim.AdamW, lr=3e-3, fused=True),
        "AdaCN": partial(AdaCN, backend=args.backend),
        "AdaCubic": partial(AdaCubic, backend=args.backend),
    }
    print(f"on {args.device:11}backend    accuracy   optimizer.step()    training step")
    accuracies = [train(name, make, x, y, args.steps) for name, make in optimizers.items()]
    if 100 * min(accuracies) < args.expect:
        raise SystemExit(f"an accuracy is below {args.expect:g} percent")


if __name__ == "__main__":
    main()
