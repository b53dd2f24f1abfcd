"""AdaCubic in Hugging Face's Trainer."""

from copy import deepcopy
from itertools import count
from typing import Any

from torch import Tensor, nn
from transformers import Trainer
from transformers.loss.loss_utils import ForCausalLMLoss

from ..adacubic import AdaCubic
from ..adacubic.derivatives import NoSecondDerivative
from ._patching import replaced

TALLIES = "_metrics", "_total_train_tokens"
FUSED_LOSSES = (
    "If it is a fused or chunked loss, as in trl's SFTTrainer, have the loss computed from the "
    "logits: pass compute_loss_func=adacn_cuda.adapters.transformers.causal_lm_loss"
)


def causal_lm_loss(outputs: Any, labels: Tensor, num_items_in_batch: Any = None) -> Tensor:
    """Next-token cross-entropy in ordinary operations, to pass as `compute_loss_func`."""
    logits = outputs["logits"]
    return ForCausalLMLoss(logits, labels, logits.shape[-1], num_items_in_batch)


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

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            if isinstance(optimizer := self._unwrapped(), AdaCubic):
                optimizer.discard_accumulated()

    def _unwrapped(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Adds the batch to the step that Trainer will ask for."""
        if not isinstance(optimizer := self._unwrapped(), AdaCubic):
            raise TypeError(f"AdaCubicTrainer needs AdaCubic, not {type(optimizer).__name__}")
        training_step, runs = super().training_step, count()

        def loss() -> Tensor:
            """As Trainer would weight it for the backward pass."""
            losses: list[Tensor] = []
            with (
                replaced(self, **self._tallies() if next(runs) else {}),
                replaced(self.accelerator, backward=lambda loss, **_: losses.append(loss)),
            ):
                training_step(model, dict(inputs), *args, **kwargs)  # it may pop the labels
            return losses.pop()

        try:
            return optimizer.accumulate(loss).to(self.args.device)
        except NoSecondDerivative as error:
            raise NoSecondDerivative(f"{error}. {FUSED_LOSSES}") from error

    def _tallies(self) -> dict[str, Any]:
        """Copies of what trl's trainers count in `compute_loss`, for a second run to add to."""
        return {name: deepcopy(vars(self)[name]) for name in TALLIES if name in vars(self)}

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs.pop("grad_norm", None)  # of p.grad, which stays empty
        super().log(logs, *args, **kwargs)
