"""The suite's tasks. Constants are chosen on one half, and only then run on the other."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import problems
from .problems import Problem


@dataclass(frozen=True)
class Task:
    name: str
    problem: Callable[[Path], Problem]
    steps: int
    batch: int
    pretrained: bool = False


CHOOSING = [
    Task("cnn-batchnorm", partial(problems.cnn, norm=True), 1200, 32),
    Task("transformer-32", partial(problems.transformer, width=32), 700, 8),
    Task("lstm", problems.lstm, 800, 8),
    Task("regression", problems.regression, 3000, 64),
    Task("resnet18-full", problems.resnet, 100, 32, pretrained=True),
    Task("gpt2-lora", partial(problems.gpt2, lora=True), 80, 4, pretrained=True),
]
JUDGING = [
    Task("cnn-plain", partial(problems.cnn, norm=False), 1200, 32),
    Task("transformer-128", partial(problems.transformer, width=128), 700, 8),
    Task("autoencoder", problems.autoencoder, 2000, 64),
    Task("pinn", problems.pinn, 2000, 64),
    Task("gpt2-full", partial(problems.gpt2, lora=False), 50, 4, pretrained=True),
]
TASKS = {task.name: task for task in CHOOSING + JUDGING}
