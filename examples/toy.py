"""The model and data that the other examples share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self.layers(x), labels)}


def dataset() -> list[dict[str, Tensor]]:
    points = torch.randn(2048, 8, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "labels": (x.sum() > 0).long()} for x in points]


def batches(rank: int = 0, world: int = 1) -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(dataset()[rank::world], batch_size=16)  # type: ignore[arg-type]


def report(name: str, model: nn.Module) -> None:
    batch = torch.utils.data.default_collate(dataset())
    device = next(model.parameters()).device
    loss = model(**{key: value.to(device) for key, value in batch.items()})["loss"]
    print(f"{name}: final loss {loss.item():.3f}\n", end="", flush=True)
