"""What sets AdaCubic's two forms apart on the host: options and state."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..flat import options
from ..flat.options import Group, Rule, common, number
from ..flat.schema import ANY, COUNTER, Buffer, Per, Schema, float64, wide
from ..records import AdaCubicSettings

HESSIAN = (
    Buffer("hessian", Per.ELEMENT, wide, ANY),
    Buffer("estimates", Per.TENSOR, float64, COUNTER),
)
COUNTS = tuple(
    Buffer(name, Per.OPTIMIZER, float64, COUNTER)
    for name in ("step", "seed", "skipped", "trials", "acceptances")
)


class Units(NamedTuple):
    """Each group names its own under "units"."""

    options: tuple[str, ...]  # those that hold for the whole optimizer
    check: Callable[[Sequence[Group]], None]
    schema: Callable[[Group], Schema]
    initial_state: Callable[[Group], Mapping[str, float]]
    settings: Callable[[Group, int], AdaCubicSettings]  # of the step that follows so many


def check_period(groups: Sequence[Group], name: str) -> None:
    if (period := common(groups, name)) is not None:
        number(name, period, Rule(options.COUNT.holds, f"None or {options.COUNT.wording}"))


def is_due(period: int | None, steps: int) -> bool:
    return period is not None and steps % period == 0
