"""What is trained: a model, its data and a budget, at full size and scaled down for one core."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Task:
    """`model` names a constructor in `bench.models`, and `shape` holds its arguments."""

    name: str
    data: str
    model: str
    epochs: int
    shape: dict[str, Any] = field(default_factory=dict)
    batch: int = 128
    weight_decay: float = 0.0
    clip: float | None = None
    lr: float = 0.2  # AdaCN's, from its paper
    shrink: int = 1  # images are averaged over squares of this side
    evaluations: int = 1  # per epoch
    channels_last: bool = True

    @property
    def is_text(self) -> bool:
        return self.data == "ptb"

    @property
    def metric(self) -> str:
        return "perplexity" if self.is_text else "accuracy, %"


def _cubic(name: str, data: str, model: str, epochs: int) -> Task:
    # The authors' code cannot take channels_last weights, so ours gets them in a run of its own.
    return Task(name, data, model, epochs, batch=256, evaluations=4, channels_last=False)


_FULL = [
    Task("lenet", "mnist", "lenet", 20, lr=0.4),
    *(
        Task(f"{model}-{data}", data, model, 200, weight_decay=5e-4)
        for data in ("cifar10", "cifar100")
        for model in ("vgg11", "resnet34", "densenet121")
    ),
    *(
        Task(f"lstm{layers}", "ptb", "lstm", 40, {"layers": layers}, 20, clip=0.25, lr=30.0)
        for layers in (1, 2, 3)
    ),
    _cubic("cubic-lenet", "mnist", "lenet", 20),
    _cubic("cubic-resnet20", "cifar10", "resnet20", 200),
    _cubic("cubic-vgg11", "cifar10", "vgg11", 200),
]

_SCALED_DOWN: dict[str, dict[str, Any]] = {
    "lenet": {"epochs": 8},
    "cubic-lenet": {"epochs": 3},
    "cubic-resnet20": {"epochs": 1, "shape": {"width": 8}, "shrink": 2, "evaluations": 8},
    "cubic-vgg11": {"epochs": 2, "shape": {"width": 8}, "shrink": 2, "evaluations": 8},
}

PRESETS = {
    "full": {task.name: task for task in _FULL},
    "small": {t.name: replace(t, **_SCALED_DOWN[t.name]) for t in _FULL if t.name in _SCALED_DOWN},
}
