"""The errors for a closure that AdaCubic cannot use."""

from typing import Any

from torch import Tensor

USAGE = (
    "Call it as `loss = optimizer.step(lambda: criterion(model(x), y))`, or with a closure that "
    "calls zero_grad() and backward(), as for torch.optim.LBFGS. In Lightning use "
    "adacn_cuda.adapters.lightning, and in Hugging Face Trainer adacn_cuda.adapters.transformers."
)


def misuse(fault: str, kind: type[Exception] = RuntimeError) -> Exception:
    return kind(f"AdaCubic's closure {fault}. {USAGE}")


def scalar(loss: Any, with_graph: bool) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise misuse(f"must give a scalar tensor as the loss, not {got}", TypeError)
    if with_graph and not loss.requires_grad:
        raise misuse("gave a loss with no graph; remove detach(), item() and no_grad()")
    # A subclass that only tags its tensors, as MONAI's does, would tag the gradients too.
    tags = type(loss) is not Tensor and type(loss).__torch_dispatch__ is Tensor.__torch_dispatch__
    return loss.as_subclass(Tensor) if tags else loss
