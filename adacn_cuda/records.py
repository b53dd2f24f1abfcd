"""The records that kernels read. Each field is 8 bytes; csrc/ declares them in the same order."""

from typing import NamedTuple

from torch import Tensor

Value = float | Tensor  # a tensor on a GPU is read there, without a wait

THREADS = 256
TILE = 4096
LONG_ROW = 16384
ADACN_RECORD = 4
POINTS = 8


class Entry(NamedTuple):
    """One tensor. csrc/tiles.h explains the fields."""

    offset: int
    rows: int
    width: int
    first_tile: int
    chunks: int
    lanes: int
    first_row: int
    first_range: int
    group: int
    ordinal: int
    first_index: int
    position: int
    window: int
    channels: int
    channels_magic: int
    channels_shift: int
    positions: int
    positions_magic: int
    positions_shift: int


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


ADACN_SCALARS = ("step", "last_norm_sq", "skipped")
ADACN_STEP_SIZE = 11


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
    totals: Tensor
    scalars: Tensor
    steps: Tensor
    last_scale: Tensor
    last_slope: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    curvature: Tensor


class AdaCubicSettings(NamedTuple):
    eta1: float
    eta2: float
    alpha1: float
    alpha2: float
    kappa_easy: float
    xi_min: float
    xi_max: float
    hessian_beta: float
    probes: float
    probe: float
    adds: float
    share: float
    noise: float
    tiny: float


class AdaCubicGroup(NamedTuple):
    lr: Value
    weight_decay: Value


class Control(NamedTuple):
    """Views of the trust region's scalars, which POINTS more follow. See csrc/adacubic/args.h."""

    xi: Tensor
    step: Tensor
    seed: Tensor
    skipped: Tensor
    loss: Tensor
    trial_loss: Tensor
    ratio: Tensor
    radius: Tensor
    nu: Tensor
    accepted: Tensor
    passes: Tensor
    valid: Tensor
    stage: Tensor
    unit: Tensor
    norm: Tensor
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
    hessian: Tensor
    gradient: Tensor
    sample: Tensor
