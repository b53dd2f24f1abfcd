"""The paper's AdaCubic, in absolute units: its options and its state."""

from collections.abc import Sequence
from typing import Any

from ..flat import options
from ..flat.options import Group, common, flag, number
from ..flat.schema import Buffer, Per, Schema, float64
from ..records import AdaCubicSettings
from .units import COUNTS, HESSIAN, Units, check_period, is_due

RULES = {
    "eta1": options.FRACTION,
    "eta2": options.FRACTION,
    "alpha1": options.AT_LEAST_ONE,
    "alpha2": options.FRACTION,
    "kappa_easy": options.Rule(lambda value: 1e-14 <= value < 1, "at least 1e-14 and below 1"),
    "xi0": options.POSITIVE,
    "xi_min": options.Rule(lambda value: 1e-36 <= value <= 1e18, "between 1e-36 and 1e18"),
    "xi_max": options.POSITIVE,
    "hutchinson_iters": options.COUNT,
    "hessian_beta": options.DECAY_RATE,
}
NOT_NEEDED = {  # arguments of the authors' code
    "grad_tol": "it only printed a message there; read optimizer.last_step instead",
    "gamma1": "it applied to steps that raise the loss, which are always rejected here",
    "solver": "there is one solver",
}
SCHEMA = Schema((*HESSIAN, Buffer("xi", Per.OPTIMIZER, float64, options.POSITIVE), *COUNTS))


def _check(groups: Sequence[Group]) -> None:
    given = {name: number(name, common(groups, name), rule) for name, rule in RULES.items()}
    flag("average_conv_kernel", common(groups, "average_conv_kernel"))
    check_period(groups, "hessian_every")
    for low, high in (("eta1", "eta2"), ("xi_min", "xi0"), ("xi0", "xi_max")):
        if given[low] > given[high]:
            raise ValueError(f"{low}={given[low]} must not exceed {high}={given[high]}")


def _settings(group: Group, steps: int) -> AdaCubicSettings:
    probes = group["hutchinson_iters"]
    return AdaCubicSettings(
        **{name: group[name] for name in RULES if name in AdaCubicSettings._fields},
        curved=1,
        judged=1,
        probes=probes if is_due(group["hessian_every"], steps) else 0,
        summed=probes > 1 or group["average_conv_kernel"],
    )


def from_version_1(group: Group, entries: list[dict[str, Any]]) -> None:
    """It had only the paper's algorithm, and kept no count of its trials."""
    group["units"] = "absolute"
    for entry in entries:
        entry.update(trials=0, acceptances=0)


UNITS = Units(
    (*RULES, "hessian_every", "average_conv_kernel"),
    _check,
    lambda group: SCHEMA,
    lambda group: {"xi": group["xi0"]},
    _settings,
)
