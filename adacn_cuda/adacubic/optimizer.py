"""AdaCubic (Tsingalis, Kotropoulos and Briat 2026, arXiv:2604.09437)."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..devices import capturing
from ..flat import checkpoint, options
from ..flat.optimizer import FlatOptimizer
from ..flat.options import Group, common, flag, number, number_or_tensor
from ..flat.schema import Schema
from ..flat.slots import Slot
from ..records import AdaCubicGroup, AdaCubicSettings, Control, Value
from .attempt import Attempt, Context, Plan
from .bucket import SCHEMA, AdaCubicBucket
from .closure import Habits, parts_of
from .graphs import GraphedCall, GraphedStep
from .region import Region
from .team import Team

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
    "hessian_every": options.COUNT,
    "hessian_beta": options.DECAY_RATE,
}
STALL_INTERVAL = 4  # steps between looks at the count of stalls
NOT_NEEDED = {
    "grad_tol": "it only printed a message there; read optimizer.last_step instead",
    "gamma1": "it applied to steps that raise the loss, which are always rejected here",
    "solver": "there is one solver",
}


class LastStep(NamedTuple):
    """What the last step did. All are tensors on the device, so reading one waits for it."""

    loss: Tensor  # before the step, without weight decay
    ratio: Tensor  # actual over predicted decrease; NaN if the step was skipped
    radius: Tensor  # that the step was solved for
    nu: Tensor  # the dual variable
    accepted: Tensor
    passes: Tensor  # over the parameters, that the dual solve took


class AdaCubic(FlatOptimizer[AdaCubicBucket]):
    """A trust-region method on Hutchinson's estimate of the Hessian diagonal.

        loss = optimizer.step(lambda: criterion(model(x), y))

    Args:
        params: float32 or float64 tensors, (name, tensor) pairs, or groups. Groups may differ only
            in `lr` and `weight_decay`.
        eta1: the least ratio of actual to predicted decrease at which a step is kept.
        eta2: the least ratio at which the region grows.
        alpha1, alpha2: the factors by which `xi`, the cube of the radius, grows and shrinks.
        kappa_easy: the relative tolerance on the step's length.
        xi0, xi_min, xi_max: the first value of `xi`, and its bounds.
        hutchinson_iters: probes per estimate. Each costs a double backward pass.
        average_conv_kernel: averages the estimate over the positions of each convolution kernel.
        hessian_every: steps between estimates. The others cost one backward and two forward passes.
        hessian_beta: the decay rate of a running average of the estimates.
        lr: scales each accepted step. The paper has 1.
        weight_decay: adds `weight_decay / 2 * |x|^2` to the loss.
        seed: of the probes. By default `torch.initial_seed()`.
        backend: "auto", "cuda", "triton", "cpu" or "reference".
    """

    FORMAT = checkpoint.Format("AdaCubic")
    SKIP_MESSAGE = (
        "AdaCubic has skipped {} steps because the loss or its derivatives held NaN or inf, or a "
        "hyperparameter in a tensor was out of range; see optimizer.skipped"
    )
    _region: Region | None = None
    _steps: int  # the host's copy of the count, for hessian_every
    _pending: Attempt | None = None  # begun by accumulate()

    def __init__(
        self,
        params: ParamsT,
        eta1: float = 0.05,
        eta2: float = 0.75,
        alpha1: float = 2.5,
        alpha2: float = 0.25,
        kappa_easy: float = 0.01,
        *,
        xi0: float = 0.05,
        xi_min: float = 1e-16,
        xi_max: float = 1e3,
        hutchinson_iters: int = 1,
        average_conv_kernel: bool = False,
        hessian_every: int = 1,
        hessian_beta: float = 0.0,
        lr: Value = 1.0,
        weight_decay: float = 0.0,
        seed: int | None = None,
        backend: str = "auto",
        **unknown: object,
    ) -> None:
        for name in unknown:
            why = f" of the authors' code: {NOT_NEEDED[name]}" if name in NOT_NEEDED else ""
            raise TypeError(f"AdaCubic does not take the argument {name!r}{why}")
        if seed is not None and not isinstance(seed, int):
            raise TypeError(f"seed must be an int or None, not {seed!r}")
        seed = torch.initial_seed() if seed is None else seed
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "eta1": eta1,
            "eta2": eta2,
            "alpha1": alpha1,
            "alpha2": alpha2,
            "kappa_easy": kappa_easy,
            "xi0": xi0,
            "xi_min": xi_min,
            "xi_max": xi_max,
            "hutchinson_iters": hutchinson_iters,
            "average_conv_kernel": average_conv_kernel,
            "hessian_every": hessian_every,
            "hessian_beta": hessian_beta,
        }
        super().__init__(params, defaults, backend, seed=(seed ^ seed >> 32) & 0xFFFFFFFF)

    @torch.compiler.disable
    def step(self, closure: Any = None) -> Any:
        """Takes one step, and returns the loss that it started from.

        The closure returns the loss. It need not call `zero_grad()` and `backward()`, but may, as
        for `torch.optim.LBFGS`. It is called twice, with the same random numbers.

        To accumulate gradients, pass a list of closures, or call `accumulate` first. The losses are
        added up, and only one is differentiated at a time.
        """
        pending, graphed = self._pending, isinstance(closure, GraphedCall)
        if pending and graphed:
            raise RuntimeError("a graphed step cannot follow accumulate(); call step() instead")
        functions = [] if graphed or (pending and closure is None) else parts_of(closure)
        region, plan = self._prepare()
        self._pending = None
        try:
            if graphed:
                attempt = closure.step.run(closure.inputs, plan, self._context())
            else:
                attempt = pending or Attempt(plan, self._context(), region)
                attempt.follow(plan)
                attempt.phases(functions).run()
            self._steps += 1
        except (KeyboardInterrupt, SystemExit):  # which may have come after the verdict
            assert self._region
            self._steps = int(self._region.control.step)
            raise
        assert self._region
        self._monitor.after_step(self._region.lead.home, self._skipped)
        if self._steps % STALL_INTERVAL == 0:
            self._region.monitor.after_step(
                self._region.lead.home, self._region.control.stalls.clone
            )
        return self._region.control.loss.to(attempt.loss_dtype, copy=True)

    @torch.compiler.disable
    def accumulate(self, closure: Callable[..., Any]) -> Tensor:
        """Adds a closure to the coming step, and returns its loss. `step()` then needs no closure.

        It is differentiated now, and called again by `step()`, so it must keep its own batch.
        """
        functions, (region, plan) = parts_of(closure), self._prepare()
        attempt = self._pending or Attempt(plan, self._context(), region)
        self._pending = None  # a closure that fails takes the whole step with it
        loss = reduce(torch.add, map(attempt.add, functions))
        self._pending = attempt
        return loss

    def discard_accumulated(self) -> None:
        """Drops the closures that `accumulate` has been given since the last step."""
        self._pending = None

    def graphed(self, function: Callable[..., Tensor]) -> GraphedStep:
        """Returns a function that takes a whole step by replaying CUDA graphs.

            step = optimizer.graphed(lambda x, y: criterion(model(x), y))
            loss = step(x, y)

        `function` must get all that varies as tensor arguments, and must not wait for the GPU.
        On other devices the steps are ordinary ones.
        """
        return GraphedStep(self, function)

    @property
    def last_step(self) -> LastStep | None:
        """What the last step did, or None before the first."""
        if self._region is None or self._steps == self._first_step:
            return None
        c = Control.of(self._region.buffer.clone())
        return LastStep(c.loss, c.ratio, c.radius, c.nu, c.accepted.bool(), c.passes.long())

    def _prepare(self) -> tuple[Region, Plan]:
        region = self._locate()
        if capturing(region.lead.home):
            raise RuntimeError(
                "a plain capture cannot replay dropout or follow hessian_every; use "
                "`step = optimizer.graphed(loss_function)`, then `step(x, y)`"
            )
        return region, self._plan()

    @cached_property
    def _memory(self) -> tuple[Habits, Team]:
        """What outlasts a step without being state: a copy of the optimizer learns it anew."""
        return Habits(), Team()

    def _context(self) -> Context:
        habits, team = self._memory
        team.named = [self._group] if self._group_known else []
        return Context(partial(AdaCubic._locate, weakref.proxy(self)), habits, team)

    def _locate(self) -> Region:
        self._begin_step()
        if self._region is None:
            raise RuntimeError("none of AdaCubic's parameters requires grad")
        return self._region

    def _plan(self) -> Plan:
        groups, first = self._check_groups(self.param_groups), self.param_groups[0]
        refresh = self._steps % first["hessian_every"] == 0
        settings = {name: first.get(name, 0) for name in AdaCubicSettings._fields}
        settings["probes"] = first["hutchinson_iters"] if refresh else 0
        return Plan(AdaCubicSettings(**settings), groups, first["average_conv_kernel"])

    def _check_groups(self, groups: Sequence[Group]) -> list[AdaCubicGroup]:
        given = {name: number(name, common(groups, name), rule) for name, rule in RULES.items()}
        flag("average_conv_kernel", common(groups, "average_conv_kernel"))
        for low, high in (("eta1", "eta2"), ("xi_min", "xi0"), ("xi0", "xi_max")):
            if given[low] > given[high]:
                raise ValueError(f"{low}={given[low]} must not exceed {high}={given[high]}")
        return [
            AdaCubicGroup(
                *(
                    number_or_tensor(n, group[n], options.NON_NEGATIVE)
                    for n in AdaCubicGroup._fields
                )
            )
            for group in groups
        ]

    def _common_options(self) -> Iterable[str]:
        return *RULES, "average_conv_kernel"

    def _check_slot(self, slot: Slot) -> None:
        if slot.sharding:
            raise ValueError(
                "AdaCubic cannot train sharded parameters (DTensor), which have no second "
                "derivative; use DistributedDataParallel, or AdaCN"
            )
        if slot.dtype.itemsize < 4:
            raise TypeError(
                f"AdaCubic cannot train {slot.dtype} weights, which would round its steps away; "
                "keep them in float32 and compute the loss under "
                "torch.autocast(device, dtype=torch.bfloat16)"
            )

    def _schema(self) -> Schema:
        return SCHEMA

    def _make_buckets(self, members: list[list[Slot]]) -> list[AdaCubicBucket]:
        self._region = Region(members, self._fixed["backend"]) if members else None
        return self._region.buckets if self._region else []

    def _initial_state(self) -> Mapping[str, float]:
        return {"xi": self.param_groups[0]["xi0"], "seed": self._fixed["seed"]}

    def _rebuild(self) -> None:
        super()._rebuild()
        if self._region:
            self._steps = self._first_step = int(self._region.control.step)

    def _started(self) -> bool:
        return self._region is not None and bool(self._region.control.step)

    def _skipped(self) -> Tensor:
        assert self._region
        return self._region.control.skipped.clone()
