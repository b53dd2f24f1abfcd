"""AdaCubic: the optimizer, its trust region, one step, the closure and its derivatives."""

from .optimizer import AdaCubic, LastStep

__all__ = ["AdaCubic", "LastStep"]
