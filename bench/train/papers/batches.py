"""A task's three splits on the training device, and its augmented batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import data
from ..data import Batch
from .tasks import Task

VOCABULARY = 10_000
CONTEXT = 35  # tokens in one example of text


@dataclass(frozen=True)
class Data:
    classes: int
    train: Batch
    validation: Batch
    test: Batch


def load(task: Task, folder: Path, device: torch.device) -> Data:
    if task.is_text:
        splits = [data.windows(text, CONTEXT) for text in data.words(folder, VOCABULARY)[1]]
    else:
        splits = data.images(folder, task.data, task.shrink)
    classes = 1 + max(int(y.max()) for _, y in splits)
    return Data(classes, *((x.to(device), y.to(device)) for x, y in splits))


def shuffled_batches(task: Task, split: Batch) -> Iterator[Batch]:
    """One epoch of whole batches, drawn with torch's global generator."""
    x, y = split
    order = torch.randperm(len(x), device=x.device)
    for rows in order[: len(x) // task.batch * task.batch].split(task.batch):
        yield _crop_and_flip(x[rows]) if task.data.startswith("cifar") else x[rows], y[rows]


def _crop_and_flip(images: Tensor) -> Tensor:
    """Shift each image by up to an eighth of its side and mirror half of them, in one gather."""
    count, _, side, _ = images.shape
    device, margin = images.device, side // 8
    shifts = torch.randint(2 * margin + 1, (2, count, 1), device=device)
    rows, columns = shifts + torch.arange(side, device=device)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    padded = F.pad(images, [margin] * 4).permute(0, 2, 3, 1)
    which = torch.arange(count, device=device)[:, None, None]
    return padded[which, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
