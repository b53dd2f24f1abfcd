"""AdaCubic in relative units: its constants, its options and its state.

docs/algorithms.md has the equations, and docs/results-adacubic.md how the constants were chosen.
"""

from collections.abc import Sequence

import torch

from ..flat import options
from ..flat.options import Group, Rule, common, number
from ..flat.schema import ANY, COUNTER, SQUARE, Buffer, Per, Schema, float64, wide
from ..records import AdaCubicSettings
from .bucket import AdaCubicBucket
from .units import COUNTS, HESSIAN, Units, check_period, is_due

SCALES = 0.02, 0.1  # the bounds of w, a tensor's root mean square at its first step
ZERO_SCALE = 0.05  # for a tensor of zeros, which shows no scale
CONSTANTS = AdaCubicSettings(
    relative=1,
    kappa_easy=0.01,
    beta1=0.85,
    beta2=0.99,
    spike=10,  # times the usual gradient or loss, beyond which one is cut down
    max_radius=0.15,
    min_radius=2e-4,  # what the budget allows however near to 0 the loss is
    budget=9,  # times the loss, that a step against every gradient's sign may promise
    warm_up=16,  # steps
    coherence=0.39,  # the longest step, as a share of the radius. Noise alone gives 0.28
    caution=20,  # how much harm to later batches shortens the radius
    confirmation=0.5,  # the share of a step's slope that the next gradient must find again
    patience=200,  # confirmed steps before the radius passes both limits
    doubling=32,  # further ones that double it
    setback=8,  # confirmed steps that an unconfirmed one cancels
    max_streak=840,
    least_ratio=-20,  # with this momentum, steps turn unstable at -11
    growth=1.25,
    retreat=0.25,  # after a rejection
    least_trust=1e-6,
    stall_ratio=-1e4,
)
SHARE = Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")
FIRST_ORDER = Schema(
    (
        Buffer("exp_avg", Per.ELEMENT, wide, ANY),
        Buffer("exp_avg_sq", Per.ELEMENT, wide, SQUARE),
        Buffer("updates", Per.TENSOR, float64, COUNTER),
        Buffer("scale", Per.TENSOR, float64, options.POSITIVE),
        Buffer("trust", Per.OPTIMIZER, float64, SHARE),
        *(
            Buffer(name, Per.OPTIMIZER, float64, SQUARE)
            for name in ("harm", "streak", "usual_gradient", "usual_loss", "top_loss", "rate")
        ),
        *COUNTS,
    )
)
SECOND_ORDER = Schema((*FIRST_ORDER.buffers, *HESSIAN))


def _check(groups: Sequence[Group]) -> None:
    check_period(groups, "trial_every")
    check_period(groups, "hessian_every")
    number("hessian_beta", common(groups, "hessian_beta"), options.DECAY_RATE)


def _settings(group: Group, steps: int) -> AdaCubicSettings:
    return CONSTANTS._replace(
        hessian_beta=group["hessian_beta"],
        curved=group["hessian_every"] is not None,
        judged=is_due(group["trial_every"], steps),
        probes=is_due(group["hessian_every"], steps),
    )


@torch.no_grad()
def measure_weights(bucket: AdaCubicBucket) -> None:
    """Sets w for the tensors that have taken no step. Its rounding hides the order of the sum."""
    if bucket.device.type == "meta":
        return
    sizes = [
        torch.linalg.vector_norm(slot.param, dtype=torch.float64) / max(slot.numel, 1) ** 0.5
        for slot in bucket.slots
    ]
    found, args = torch.stack(sizes).float().double(), bucket.args
    scales = found.clamp(*SCALES).where(found > 0, ZERO_SCALE)
    args.scale.copy_(scales.where(args.updates == 0, args.scale))


UNITS = Units(
    ("trial_every", "hessian_every", "hessian_beta"),
    _check,
    lambda group: FIRST_ORDER if group["hessian_every"] is None else SECOND_ORDER,
    lambda group: {"trust": 1, "scale": ZERO_SCALE},
    _settings,
)
