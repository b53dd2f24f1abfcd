"""AdaCN: the optimizer, its passes, stepping in the backward pass, and the ramp of rho."""

from .optimizer import AdaCN
from .scheduler import RhoScheduler

__all__ = ["AdaCN", "RhoScheduler"]
