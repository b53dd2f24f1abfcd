"""AdaCN (Liu et al. 2021, doi:10.1155/2021/5790608)."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import backends
from ..flat import checkpoint, ranks
from ..flat.bucket import bind
from ..flat.optimizer import FlatOptimizer
from ..flat.options import DECAY_RATE, NON_NEGATIVE, POSITIVE, Group, common, flag, number_or_tensor
from ..flat.schema import Schema
from ..flat.sharding import cuts_rows
from ..flat.slots import Slot, fingerprint
from ..records import AdaCNGroup, AdaCNSettings, Value
from .bucket import BUFFERS, AdaCNBucket
from .in_backward import NO_SCALER, InBackward, Stepper, take_over
from .passes import Plan, take_step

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

    FORMAT = checkpoint.Format("AdaCN")
    SKIP_MESSAGE = (
        "AdaCN has skipped {} segment updates because their gradients held NaN or inf, or a "
        "hyperparameter in a tensor was out of range; see optimizer.skipped"
    )
    _step_supports_amp_scaling = True  # GradScaler then sets grad_scale and found_inf on us
    _hooks: InBackward | None = None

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
        hooks = self._in_backward
        if hooks and hasattr(self, "found_inf"):
            raise RuntimeError(NO_SCALER)
        if hooks:
            self._begin_backward()(self._params())
        else:
            plan = self._plan()
            take_step(self._buckets, plan)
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
        if ranks.world_size() > 1:
            raise RuntimeError("step_in_backward() would run before ranks average their gradients")
        if not (hooks := self._in_backward):
            self._sync()
            if not self._started():
                self._drop_buffers()  # so that the new ones need not exist beside them
            hooks = self._hooks = InBackward(self, self._begin_backward)
            self._members = None  # forces new buckets, one per parameter
            self._sync()
        take_over(self._params())
        hooks.hook(self._params())
        return hooks

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        take_over(param_group["params"])
        if self._hooks and self._hooks.hooked:
            self._hooks.hook(param_group["params"])

    @property
    def _in_backward(self) -> InBackward | None:
        if self._hooks and not self._hooks.active:
            self._hooks = self._members = None
        return self._hooks

    def _begin_backward(self) -> Stepper:
        plan = self._plan()
        return partial(_step_and_free, self._bucket_of, plan)

    def _plan(self) -> Plan:
        """Checks everything, before anything changes."""
        groups = self._check_groups(self.param_groups)
        self._begin_step()
        scale, clip = getattr(self, "grad_scale", None), self.param_groups[0]["max_grad_norm"]
        settings = AdaCNSettings(
            grad_scale=1.0 if scale is None else scale,
            found_inf=getattr(self, "found_inf", 0.0),
            max_grad_norm=math.inf if clip is None else clip,
        )
        global_scope = self._fixed["scope"] == "global"
        group = self._partners() if global_scope or clip is not None else None
        return Plan(settings, groups, clip is not None, global_scope, group)

    def _partners(self) -> "dist.ProcessGroup | None":
        """The ranks that model-wide sums must reach, beyond those that shard a parameter."""
        if self._group_known or (world := ranks.world_size()) == 1:
            return self._group
        slots = [slot for bucket in self._buckets for slot in bucket.slots]
        spans_job = any(slot.sharding and slot.sharding.mesh.size() == world for slot in slots)
        if not spans_job and ranks.meet(fingerprint(slots)) is ranks.Peers.DIFFERENT:
            raise RuntimeError(
                "max_grad_norm and scope='global' need sums over the whole model, and other ranks' "
                "optimizers hold other weights. If those are parts of this model, as in pipeline "
                "stages, call optimizer.set_process_group(group) with the ranks that have one part "
                "each; under ZeroRedundancyOptimizer, zero.optim.set_process_group("
                "zero.process_group). If each rank has a model of its own, pass None"
            )
        self._group_known = True
        return None

    def _check_groups(self, groups: Sequence[Group]) -> list[AdaCNGroup]:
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
        records = []
        for group in groups:
            betas = group["betas"]
            if not isinstance(betas, Sequence) or len(betas) != 2:
                raise ValueError(f"betas must be a pair of numbers, not {betas!r}")
            records.append(
                AdaCNGroup(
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
            )
        return records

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

    def _schema(self) -> Schema:
        return Schema(BUFFERS, self._fixed["scope"] == "row", self._fixed["state_dtype"])

    def _bucket_key(self, slot: Slot) -> Hashable:
        return slot.ordinal if self._in_backward else super()._bucket_key(slot)

    def _make_buckets(self, members: list[list[Slot]]) -> list[AdaCNBucket]:
        schema, fixed = self._schema(), self._fixed
        chosen = [backends.choose(fixed["backend"], slots[0].device) for slots in members]
        buckets = [AdaCNBucket(slots, schema, fixed["scope"] == "global") for slots in members]
        bind(buckets, chosen)
        self._bucket_of = {slot.identity: bucket for bucket in buckets for slot in bucket.slots}
        return buckets

    def _drop_buffers(self) -> None:
        entries = self.state
        for slot in (slot for bucket in self._buckets for slot in bucket.slots):
            for buffer in BUFFERS:
                del entries[slot.param][buffer.name]
        self._retired += [bucket for bucket in self._buckets if bucket.table.captured]
        self.state, self._buckets, self._bucket_of, self._layout = entries, [], {}, None

    def _started(self) -> bool:
        return any(bucket.args.step.any() for bucket in self._buckets)

    def _skipped(self) -> Tensor:
        first, *others = (bucket.args.skipped for bucket in self._buckets)
        return (
            torch.cat([first, *(t.to(first.device) for t in others)]) if others else first
        ).sum()


def _step_and_free(bucket_of: dict[int, AdaCNBucket], plan: Plan, params: Iterable[Tensor]) -> None:
    """Leaves a parameter that has moved since the plan was made to the next `step()`."""
    buckets = {bucket_of.get(id(param)): None for param in params if param.grad is not None}
    if ready := [bucket for bucket in buckets if bucket and bucket.table.in_place()]:
        take_step(ready, plan, free=True)
