"""The ramp of `rho` that the AdaCN paper uses."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..flat import options


class RhoScheduler:
    """Raises each group's `rho` to its initial value: `rho * gamma ** (total_epochs - epoch)`.

    Epochs count from 1, and `rho` stays put after the last. Call `step()` after each epoch.
    """

    def __init__(self, optimizer: Optimizer, total_epochs: int = 200, gamma: float = 0.9) -> None:
        if not all("rho" in group for group in optimizer.param_groups):
            raise TypeError(f"RhoScheduler needs AdaCN, not {type(optimizer).__name__}")
        self.optimizer = optimizer
        self.total_epochs = options.number("total_epochs", total_epochs, options.COUNT)
        self.gamma = options.number("gamma", gamma, options.FRACTION)
        self.epoch = 1
        self._apply()

    def step(self) -> None:
        self.epoch += 1
        self._apply()

    def get_last_rho(self) -> list[float]:
        return [float(group["rho"]) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"total_epochs": self.total_epochs, "gamma": self.gamma, "epoch": self.epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.total_epochs, self.gamma, self.epoch = (state_dict[key] for key in self.state_dict())
        self._apply()

    def _apply(self) -> None:
        factor = self.gamma ** max(self.total_epochs - self.epoch, 0)
        groups = self.optimizer.param_groups
        for group in groups:  # all before any is changed, since groups may share one tensor
            if "initial_rho" not in group:
                group["initial_rho"] = float(group["rho"])
        for group in groups:
            if isinstance(group["rho"], Tensor):
                group["rho"].fill_(group["initial_rho"] * factor)
            else:
                group["rho"] = group["initial_rho"] * factor
