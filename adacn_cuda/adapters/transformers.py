"""AdaCN and AdaCubic in Hugging Face's Trainer."""

from collections.abc import Callable
from copy import deepcopy
from inspect import ismethod
from itertools import count
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer
from transformers.loss.loss_utils import ForCausalLMLoss

from ..adacn import AdaCN
from ..adacubic import AdaCubic
from ..adacubic.derivatives import NoSecondDerivative
from ..flat import rates
from ._logging import diagnostics_of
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


def _as_class(make: Callable[..., Optimizer]) -> type[Optimizer]:
    """Trainer takes all but an Optimizer class for a factory of its own kind, `.paper` included."""
    return type("Made", (Optimizer,), {"__new__": lambda _, *args, **kwargs: make(*args, **kwargs)})


class _Trainer(Trainer):
    """Has one of our optimizers unless it is given another, and logs its `diagnostics()`."""

    OPTIMIZER: ClassVar[type[AdaCN | AdaCubic]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self.optimizer, self.OPTIMIZER):
            rates.warn_if_dropped(self.args, self.optimizer.param_groups)
        elif self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            self.optimizer_cls_and_kwargs = self.OPTIMIZER, {}

    def _options(self) -> dict[str, Any]:
        """What the optimizer takes from the arguments, which a search changes for each trial."""
        return {}

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if given := self.optimizer_cls_and_kwargs:
            make, options = given
            given = _as_class(make) if ismethod(make) else make, self._options() | options
        with replaced(self, optimizer_cls_and_kwargs=given):
            return super().create_optimizer(*args, **kwargs)

    def _unwrapped(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """A callback would come too late: Trainer's own have written the logs by then."""
        if "loss" in logs:
            logs |= {name: v.item() for name, v in diagnostics_of([self._unwrapped()]).items()}
        super().log(logs, *args, **kwargs)


class AdaCNTrainer(_Trainer):
    """A Trainer that steps with AdaCN. To use a subclass of Trainer, inherit from both.

    AdaCN gets the arguments' `weight_decay`, and their `learning_rate` if that was set.
    """

    OPTIMIZER = AdaCN

    def _options(self) -> dict[str, Any]:
        rate = rates.chosen_rate(self.args)
        return {} if rate is None else {"lr": rate}


class AdaCubicTrainer(_Trainer):
    """A Trainer that steps with AdaCubic. To use a subclass of Trainer, inherit from both.

    Without `optimizers` or `optimizer_cls_and_kwargs`, AdaCubic gets its defaults and the
    arguments' `weight_decay`. `learning_rate` and `max_grad_norm` play no part, since the trust
    region sets the step's length.
    """

    OPTIMIZER = AdaCubic

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.args.fp16:
            raise ValueError("AdaCubic cannot scale the loss for fp16; use bf16=True")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            if isinstance(optimizer := self._unwrapped(), AdaCubic):
                optimizer.discard_accumulated()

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
