"""AdaCN (Liu et al. 2021, doi:10.1155/2021/5790608)."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Size, Tensor
from torch.optim.optimizer import ParamsT

from .. import backends
from ..flat.buckets import AdaCNBucket, segments
from ..flat.optimizer import FlatOptimizer
from ..flat.options import DECAY_RATE, NON_NEGATIVE, POSITIVE, Group, common, flag, number_or_tensor
from ..flat.sharding import cuts_rows
from ..flat.slots import Slot
from ..flat.table import GRADIENTS
from ..records import ADACN_SCALARS, AdaCNGroup, AdaCNSettings, Value
from .in_backward import NO_SCALER, InBackward

_grad = attrgetter("grad")
SCOPES = ("row", "tensor", "global")


class AdaCN(FlatOptimizer[AdaCNBucket]):
    """Momentum, preconditioned by a diagonal secant estimate of curvature with a cubic shift.

    Args:
        params: tensors, (name, tensor) pairs, or groups, as for any `torch.optim` optimizer.
        lr: the step size. It is on the scale of SGD's, far above AdamW's.
        betas: decay rates of the averages of the gradient and of the squared curvature.
        eps: damps the secant update. The paper uses 1e-8.
        rho: the weight of the cubic term.
        theta: the least curvature. Where curvature stays there, AdaCN is momentum SGD.
        weight_decay: an L2 penalty, or AdamW's kind with `decoupled_weight_decay`.
        scope: what shares one secant equation: each "row" (slice along dim 0), each "tensor", or,
            as in the paper, everything ("global").
        maximize: climb instead of descending.
        max_grad_norm: clips the model-wide gradient norm, without changing `p.grad`.
        state_dtype: `torch.bfloat16` halves the state. By default it is float32 or wider.
        backend: "auto", "cuda", "triton", "cpu" or "reference".
    """

    NAME = "AdaCN"
    SKIP_MESSAGE = (
        "AdaCN has skipped {} segment updates because their gradients held NaN or inf; "
        "see optimizer.skipped"
    )
    _step_supports_amp_scaling = True  # GradScaler then sets grad_scale and found_inf on us
    _in_backward: InBackward | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: Value = 0.2,
        betas: tuple[Value, Value] = (0.9, 0.999),
        eps: float = 1e-6,
        rho: Value = 5.0,
        theta: float = 1.0,
        weight_decay: float = 0.0,
        *,
        scope: str = "row",
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        backend: str = "auto",
    ) -> None:
        if scope not in SCOPES:
            raise ValueError(f"scope must be one of {SCOPES}, not {scope!r}")
        if state_dtype not in (None, torch.float32, torch.bfloat16):
            raise ValueError(
                f"state_dtype must be None, torch.float32 or torch.bfloat16, not {state_dtype}; "
                "float16 has too little range for squared curvature"
            )
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "rho": rho,
            "theta": theta,
            "weight_decay": weight_decay,
            "scope": scope,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(params, defaults, backend, scope=scope, state_dtype=state_dtype)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. Returns the closure's result, if any."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._in_backward and hasattr(self, "found_inf"):
            raise RuntimeError(NO_SCALER)
        self._sync()
        self._update(self._buckets)
        if self._buckets:
            self._monitor.after_step(self._buckets[0].home, self._skipped)
        return loss

    def step_in_backward(self) -> InBackward:
        """From now on, updates each parameter as soon as its gradient is ready, and frees it.

        Every `backward()` is then a step. Keep calling `step()`, for schedulers and warnings.
        `remove()` on the result goes back to ordinary steps.
        """
        if self._fixed["scope"] == "global" or self.param_groups[0]["max_grad_norm"] is not None:
            raise ValueError(
                "scope='global' and max_grad_norm need every gradient at once, so they cannot "
                "step in the backward pass"
            )
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            raise RuntimeError("step_in_backward() would run before ranks average their gradients")
        if not self._in_backward:
            self._sync()
            if not any(bucket.args.scalars.any() for bucket in self._buckets):
                self._drop_buffers()  # still all zeros, so the new ones need not exist beside them
            self._in_backward = InBackward(self)
            self._watched = None  # forces new buckets, one per parameter
            self._sync()
        return self._in_backward

    def _update(self, buckets: Sequence[AdaCNBucket]) -> None:
        groups = self._check_groups(self.param_groups)
        scale, clip = getattr(self, "grad_scale", None), self.param_groups[0]["max_grad_norm"]
        settings = AdaCNSettings(
            grad_scale=1.0 if scale is None else scale,
            found_inf=getattr(self, "found_inf", 0.0),
            max_grad_norm=math.inf if clip is None else clip,
        )
        try:
            live = []
            for bucket in buckets:
                table = bucket.table
                table.point(GRADIENTS, list(map(_grad, table.params)))
                if active := table.active():
                    table.stage_weights()
                    table.send([*settings, *groups])
                    torch.autograd.graph.increment_version(active)
                    live.append(bucket)
            _run_passes(live, clip is not None, self._fixed["scope"] == "global")
        finally:
            for bucket in buckets:
                bucket.table.release()

    def _check_groups(self, groups: Sequence[Group]) -> list[Value]:
        """Returns the groups' records, end to end."""
        scope = common(groups, "scope")
        if scope != self._fixed["scope"]:
            raise ValueError(
                f"this optimizer has scope={self._fixed['scope']!r}, and its state cannot serve "
                f"scope={scope!r}; pass the scope to the constructor"
            )
        if scope == "global":
            common(groups, "eps")
        if (clip := common(groups, "max_grad_norm")) is not None:
            number_or_tensor("max_grad_norm", clip, POSITIVE)
            if self._in_backward:
                raise ValueError("max_grad_norm cannot be used with step_in_backward()")
        values: list[Value] = []
        for group in groups:
            betas = group["betas"]
            if not isinstance(betas, Sequence) or len(betas) != 2:
                raise ValueError(f"betas must be a pair of numbers, not {betas!r}")
            values += AdaCNGroup(
                number_or_tensor("lr", group["lr"], NON_NEGATIVE),
                number_or_tensor("betas[0]", betas[0], DECAY_RATE),
                number_or_tensor("betas[1]", betas[1], DECAY_RATE),
                number_or_tensor("eps", group["eps"], NON_NEGATIVE),
                number_or_tensor("rho", group["rho"], NON_NEGATIVE),
                number_or_tensor("theta", group["theta"], POSITIVE),
                number_or_tensor("weight_decay", group["weight_decay"], NON_NEGATIVE),
                flag("decoupled_weight_decay", group["decoupled_weight_decay"]),
                flag("maximize", group["maximize"]),
            )
        return values

    def _common_options(self) -> Iterable[str]:
        return "scope", "max_grad_norm", *(["eps"] if self._fixed["scope"] == "global" else [])

    def _check_slot(self, slot: Slot) -> None:
        if slot.dtype == torch.float64 and self._fixed["state_dtype"]:
            raise ValueError("float64 parameters keep float64 state; leave state_dtype unset")
        if self._fixed["scope"] == "row" and cuts_rows(slot.param):
            raise ValueError(
                f"parameter {slot.ordinal} is sharded along a dimension other than 0, which cuts "
                "its rows; use scope='tensor'"
            )

    def _state_shapes(self, param: Tensor) -> dict[str, Size]:
        return (
            dict.fromkeys(("exp_avg", "exp_avg_sq", "curvature"), param.shape)
            | dict.fromkeys(
                ("last_scale", "last_slope"), segments(param.shape, self._fixed["scope"])
            )
            | dict.fromkeys(ADACN_SCALARS, Size())
        )

    def _bucket_key(self, slot: Slot) -> Hashable:
        return slot.ordinal if self._in_backward else super()._bucket_key(slot)

    def _make_buckets(self, members: list[list[Slot]]) -> list[AdaCNBucket]:
        fixed = self._fixed
        buckets = [
            AdaCNBucket(
                slots,
                backends.choose(fixed["backend"], slots[0].device),
                len(self.param_groups),
                fixed["scope"],
                fixed["state_dtype"],
            )
            for slots in members
        ]
        if self._in_backward:
            self._in_backward.attach(buckets)
        return buckets

    def _skipped(self) -> Tensor:
        first, *others = (bucket.skipped for bucket in self._buckets)
        return (
            torch.cat([first, *(t.to(first.device) for t in others)]) if others else first
        ).sum()


def _run_passes(buckets: Sequence[AdaCNBucket], clip: bool, global_scope: bool) -> None:
    if clip:
        for bucket in buckets:
            bucket.run("adacn_norm")
            bucket.reduce()
        _total(buckets)
    for bucket in buckets:
        bucket.run("adacn_prepare")
        if bucket.splits:
            bucket.run("adacn_dot")
            bucket.reduce()
    if global_scope:
        _total(buckets)
    for bucket in buckets:
        bucket.run("adacn_update")
        bucket.reduce()
        bucket.run("adacn_commit")
        bucket.table.write_back()


def _total(buckets: Sequence[AdaCNBucket]) -> None:
    """Gives every bucket the model-wide sums."""
    for bucket in buckets:
        bucket.run("adacn_total")
    if len(buckets) > 1:
        totals = torch.stack([bucket.args.totals.to(buckets[0].home) for bucket in buckets]).sum(0)
        for bucket in buckets:
            bucket.args.totals.copy_(totals)
