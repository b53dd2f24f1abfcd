"""AdaCN and AdaCubic in Lightning."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from ..adacubic import AdaCubic
from ._logging import diagnostics_of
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


class DiagnosticsCallback(Callback):
    """Logs `diagnostics()` of each AdaCN and AdaCubic, every `log_every_n_steps` steps."""

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:  # type: ignore[override]
        if trainer._logger_connector.should_update_logs:
            module.log_dict(diagnostics_of(trainer.optimizers), on_step=True, on_epoch=False)


class AdaCubicCallback(DiagnosticsCallback):
    """Lets AdaCubic run an ordinary `training_step`: `Trainer(callbacks=[AdaCubicCallback()])`.

    `training_step` runs as usual when its batch comes, and again at the trial point if the step
    has a trial. Only the first run is logged, and its outputs are what the hooks get.
    """

    def __init__(self) -> None:
        self._patches = ExitStack()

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

        optimizer, training_step = optimizers[0], trainer.strategy.training_step

        def accumulate(*batch: Any) -> Any:
            outputs: list[Any] = []

            def loss() -> Tensor:
                with _unrecorded(module) if outputs else nullcontext():
                    output = training_step(*batch)
                if output is None:
                    raise ValueError("with AdaCubic, training_step must always return a loss")
                if not outputs:
                    outputs.append(_detached(output))
                value = output if isinstance(output, Tensor) else output["loss"]  # type: ignore[index]
                return value / trainer.accumulate_grad_batches

            optimizer.accumulate(loss)
            return outputs[0]

        def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
            kwargs["closure"]()  # Lightning's own: it runs the last batch, and the hooks
            return args, {}

        enter = self._patches.enter_context
        enter(replaced(trainer.strategy, training_step=accumulate))
        enter(replaced(module, backward=ignore))
        enter(optimizer.register_step_pre_hook(before_step))
        self._patches.callback(optimizer.discard_accumulated)

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:  # where Lightning drops old gradients
            trainer.optimizers[0].discard_accumulated()  # type: ignore[attr-defined]

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._patches.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self._patches.close()
