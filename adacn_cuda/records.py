"""What Python and the kernels must agree on. Each field of a record is 8 bytes.

Triton derives its offsets from these, and the extension is checked against them when it loads.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

Value = float | Tensor  # a tensor on a GPU is read there, without a wait

THREADS = 256
TILE = 4096
LONG_ROW = 32768
NARROW_ROW = 16
ADACN_TALLY_SIZE = 4
POINTS = 8
WEIGHTS, GRADIENTS, PRODUCTS = range(3)  # the arrays of addresses in a table

ADACN_PASSES = tuple(
    f"adacn_{name}" for name in ("norm", "prepare", "dot", "reduce", "total", "update", "commit")
)
ADACUBIC_PASSES = tuple(
    f"adacubic_{name}"
    for name in (
        *("probe", "accumulate", "average", "survey"),
        *("bracket", "measure", "narrow", "trial", "verdict", "settle"),
        *("screen", "admit", "absorb", "bound", "gauge", "move", "review"),
    )
)


class Entry(NamedTuple):
    """One tensor. csrc/tiles.h explains the fields."""

    channels: int
    channels_magic: int
    channels_shift: int
    positions: int
    positions_magic: int
    positions_shift: int
    offset: int
    rows: int
    width: int
    first_tile: int
    chunks: int
    lanes: int
    tile_rows: int
    first_row: int
    first_range: int
    group: int
    ordinal: int
    first_index: int
    position: int
    elements: int
    segment: int
    window: int


class Range(NamedTuple):
    """Tiles whose tallies are summed."""

    first_tile: int
    tiles: int
    tensor: int


class AdaCNSettings(NamedTuple):
    grad_scale: Value
    found_inf: Value
    max_grad_norm: Value


class AdaCNGroup(NamedTuple):
    lr: Value
    beta1: Value
    beta2: Value
    eps: Value
    rho: Value
    theta: Value
    weight_decay: Value
    decoupled: float
    maximize: float
    relative: float


class AdaCNTotals(NamedTuple):
    dot: float
    fourth: float
    grad_size: float
    slope: float
    last_norm_sq: float


class AdaCNStep(NamedTuple):
    """A tensor's constants for one step. They are as wide as its arithmetic."""

    grad_factor: float
    decay: float
    shrink: float
    beta1: float
    rest1: float
    beta2: float
    rest2: float
    eps: float
    theta: float
    shift: float
    scale: float
    share: float
    rms_rest: float
    of_moment: float
    of_gradient: float
    of_weight: float


class AdaCNArgs(NamedTuple):
    """What follows the table in the argument of each AdaCN pass."""

    entries: Tensor
    owners: Tensor
    tensors: int
    ranges: Tensor
    range_count: int
    global_scope: int
    partials: Tensor
    sums: Tensor
    secants: Tensor
    totals: Tensor
    constants: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    curvature: Tensor
    last_scale: Tensor
    last_slope: Tensor
    grad_rms: Tensor
    step: Tensor
    last_norm_sq: Tensor
    weight_unit: Tensor
    skipped: Tensor


# What makes a stall, and what follows one. See csrc/adacubic/args.h.
COLLAPSE, STEEP, FLAT, GONE = 1e-11, 100.0, 1e-8, 1e-4
SLACK, FADE = 0.03, 0.995


class AdaCubicSettings(NamedTuple):
    """Those of the other units stay 0. csrc/adacubic/args.h explains the fields."""

    kappa_easy: float = 0
    hessian_beta: float = 0
    eta1: float = 0
    eta2: float = 0
    alpha1: float = 0
    alpha2: float = 0
    xi0: float = 0
    xi_min: float = 0
    xi_max: float = 0
    beta1: float = 0
    beta2: float = 0
    spike: float = 0
    max_radius: float = 0
    min_radius: float = 0
    budget: float = 0
    warm_up: float = 0
    coherence: float = 0
    caution: float = 0
    confirmation: float = 0
    patience: float = 0
    doubling: float = 0
    setback: float = 0
    max_streak: float = 0
    least_ratio: float = 0
    growth: float = 0
    retreat: float = 0
    least_trust: float = 0
    stall_ratio: float = 0
    relative: float = 0
    curved: float = 0
    judged: float = 0
    probes: float = 0
    summed: float = 0
    probe: float = 0
    adds: float = 0
    noise: float = 0
    tiny: float = 0


class AdaCubicGroup(NamedTuple):
    lr: Value
    weight_decay: Value


class Control(NamedTuple):
    """Views of the trust region's scalars, which POINTS more follow. See csrc/adacubic/args.h."""

    xi: Tensor
    step: Tensor
    seed: Tensor
    skipped: Tensor
    trials: Tensor
    acceptances: Tensor
    trust: Tensor
    harm: Tensor
    streak: Tensor
    usual_gradient: Tensor
    usual_loss: Tensor
    top_loss: Tensor
    rate: Tensor
    loss: Tensor
    trial_loss: Tensor
    ratio: Tensor
    radius: Tensor
    nu: Tensor
    accepted: Tensor
    passes: Tensor
    stalls: Tensor
    slack: Tensor
    peak: Tensor
    clip: Tensor
    valid: Tensor
    stage: Tensor
    unit: Tensor
    norm: Tensor
    slope: Tensor
    base: Tensor
    least: Tensor
    may_fill: Tensor
    shift: Tensor
    fill: Tensor
    pivot: Tensor

    @classmethod
    def of(cls, buffer: Tensor) -> "Control":
        return cls(*buffer[:-POINTS].unbind())


class AdaCubicArgs(NamedTuple):
    """What follows the table in the argument of each AdaCubic pass."""

    entries: Tensor
    owners: Tensor
    tensors: int
    control: Tensor
    partials: Tensor
    all_partials: Tensor
    all_tiles: int
    moved: Tensor
    estimates: Tensor
    updates: Tensor
    scale: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    hessian: Tensor
    scratch: Tensor
    sample: Tensor


def _declarations() -> dict[str, Any]:
    """Each constant's value, and each record's fields and words."""
    declared: dict[str, Any] = {
        "PASSES": ADACN_PASSES + ADACUBIC_PASSES,
        "THREADS": THREADS,
        "TILE": TILE,
        "LONG_ROW": LONG_ROW,
        "NARROW_ROW": NARROW_ROW,
        "ADACN_TALLY_SIZE": ADACN_TALLY_SIZE,
        "POINTS": POINTS,
    }
    for name, record in globals().items():
        if isinstance(record, type) and issubclass(record, tuple):
            fields = ["table"] * name.endswith("Args") + list(vars(record)["_fields"])
            declared[name] = fields, len(fields) + POINTS * (record is Control)
    return declared


def disagreements(compiled: Mapping[str, Any]) -> list[str]:
    """The names that an extension declares otherwise. It gives a record's fields as C++ text."""

    def parsed(name: str) -> Any:
        match compiled.get(name):
            case (str(text), float(words)):
                return re.findall(r"(\w+)\s*[,;]", text), words
            case other:
                return other

    return [name for name, ours in _declarations().items() if parsed(name) != ours]
