"""AdaCN and AdaCubic: cubic-regularized optimizers for PyTorch, as fused kernels."""

from ._locate import defer_to_installed_copy

if not defer_to_installed_copy():
    from .adacn import AdaCN, RhoScheduler
    from .adacubic import AdaCubic, LastStep

__all__ = ["AdaCN", "AdaCubic", "LastStep", "RhoScheduler"]
__version__ = "0.2.0"
