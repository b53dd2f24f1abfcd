"""AdaCubic in Lightning."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from ..adacubic import AdaCubic
from ._patching import ignore, replaced


@contextmanager
def _unrecorded(module: LightningModule) -> Iterator[None]:
    """Drops whatever `training_step` logs or adds to its metrics."""
    with ExitStack() as stack:
        stack.enter_context(replaced(module, log=ignore, log_dict=ignore))
        for metric in module.modules():
            if isinstance(metric, Metric):
                scratch = {name: vars(metric)[name] for name in ("_update_count", "_forward_cache")}
                for name, value in metric.metric_state.items():
                    scratch[name] = value.clone() if isinstance(value, Tensor) else list(value)
                stack.enter_context(replaced(metric, **scratch))
        yield


def _detached(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _detached(item) for key, item in value.items()}
    return value.detach() if isinstance(value, Tensor) else value


class AdaCubicCallback(Callback):
    """Lets AdaCubic run an ordinary `training_step`: `Trainer(callbacks=[AdaCubicCallback()])`.

    Batches are kept until the optimizer steps. `training_step` then runs twice on each, and only
    the first run is logged. Until then, `on_train_batch_end` gets the previous step's outputs.
    """

    def __init__(self) -> None:
        self._patches = ExitStack()
        self._batches: list[tuple[Any, ...]] = []

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        optimizers = trainer.optimizers
        if len(optimizers) != 1 or not isinstance(optimizers[0], AdaCubic):
            raise TypeError("AdaCubicCallback needs configure_optimizers() to return one AdaCubic")
        if not module.automatic_optimization:
            raise ValueError("AdaCubicCallback needs automatic optimization")
        if trainer.precision == "16-mixed":
            raise ValueError("AdaCubic cannot scale the loss for 16-mixed; use 'bf16-mixed'")
        if trainer.gradient_clip_val:
            raise ValueError("AdaCubic's trust region bounds each step; remove gradient_clip_val")

        training_step = trainer.strategy.training_step
        outputs: list[Any] = [torch.zeros((), device=module.device)]
        closures = []

        def loss(batch: tuple[Any, ...], runs: list[None]) -> Tensor:
            with ExitStack() as stack:
                stack.enter_context(replaced(module, _current_fx_name="training_step"))
                if runs:
                    stack.enter_context(_unrecorded(module))
                output = training_step(*batch)
            if output is None:
                raise ValueError("with AdaCubic, training_step must return a loss for every batch")
            if not runs:
                outputs[0] = _detached(output)
            runs.append(None)
            value = output if isinstance(output, Tensor) else output["loss"]  # type: ignore[index]
            return value / trainer.accumulate_grad_batches

        def before(optimizer: Any, args: Any, kwargs: Any) -> Any:
            closures.append(kwargs["closure"])
            batches, self._batches = self._batches, []
            return args, {"closure": [partial(loss, batch, []) for batch in batches]}

        def after(optimizer: Any, args: Any, kwargs: Any) -> None:
            closures.pop()()  # Lightning's own closure, for its hooks and its record of the outputs

        self._batches = []
        enter = self._patches.enter_context
        enter(replaced(trainer.strategy, training_step=lambda *_: outputs[0]))
        enter(replaced(module, backward=ignore))
        enter(optimizers[0].register_step_pre_hook(before))
        enter(optimizers[0].register_step_post_hook(after))

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        takes_index = len(inspect.signature(module.training_step).parameters) > 1
        self._batches.append((batch, batch_idx) if takes_index else (batch,))

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._patches.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self._patches.close()
