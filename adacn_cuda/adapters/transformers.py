"""AdaCubic in Hugging Face's Trainer."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from ..adacubic import AdaCubic
from ._patching import replaced


class AdaCubicTrainer(Trainer):
    """A Trainer that steps with AdaCubic. To use a subclass of Trainer, inherit from both.

    Without `optimizers` or `optimizer_cls_and_kwargs`, AdaCubic gets its defaults and the
    arguments' `weight_decay`. `learning_rate` and `max_grad_norm` play no part, since the trust
    region sets the step's length.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.args.fp16:
            raise ValueError("AdaCubic cannot scale the loss for fp16; use bf16=True")
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            self.optimizer_cls_and_kwargs = AdaCubic, {}
        self._pending: list[Any] = []

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._pending = []
        return super().train(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Keeps each micro-batch, and steps on all of them at the last."""
        wrapper: Any = self.optimizer
        if not isinstance(wrapper.optimizer, AdaCubic):
            raise TypeError(
                f"AdaCubicTrainer needs AdaCubic, not {type(wrapper.optimizer).__name__}"
            )
        self._pending.append(partial(self._loss, model, inputs, args, kwargs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        parts, self._pending = self._pending, []
        loss = wrapper.optimizer.step(parts)

        # Trainer is about to call step() itself. A scheduler looks for signs of that call.
        once = ExitStack()
        once.enter_context(replaced(wrapper, step=once.close))
        wrapper._opt_called = True
        return loss.to(self.args.device)

    def _loss(self, model: nn.Module, inputs: Any, args: Any, kwargs: Any) -> Tensor:
        """The loss as Trainer would weight it for the backward pass."""
        losses = []
        with replaced(self.accelerator, backward=lambda loss, **_: losses.append(loss)):
            super().training_step(model, dict(inputs), *args, **kwargs)  # it may pop the labels
        return losses.pop()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs.pop("grad_norm", None)  # of p.grad, which stays empty
        super().log(logs, *args, **kwargs)
