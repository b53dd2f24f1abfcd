"""What the adapters log."""

from collections.abc import Sequence

from torch import Tensor

from ..adacn import AdaCN
from ..adacubic import AdaCubic


def diagnostics_of(optimizers: Sequence[object]) -> dict[str, Tensor]:
    """Named as in "AdaCN/skipped", or with several optimizers "AdaCN-1/skipped"."""
    values: dict[str, Tensor] = {}
    for index, optimizer in enumerate(optimizers):
        if isinstance(optimizer, AdaCN | AdaCubic):
            prefix = optimizer.FORMAT.optimizer + (f"-{index}" if len(optimizers) > 1 else "")
            values |= {f"{prefix}/{name}": v.float() for name, v in optimizer.diagnostics().items()}
    return values
