"""AdaCubic (Tsingalis, Kotropoulos and Briat 2026, arXiv:2604.09437)."""

import math
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..backends import BackendName
from ..devices import capturing
from ..flat import checkpoint, options, rates
from ..flat.optimizer import FlatOptimizer, eager
from ..flat.options import Group, common, number_or_tensor
from ..flat.schema import Schema
from ..flat.slots import Slot
from ..records import AdaCubicGroup, Control, Value
from . import paper, relative
from .attempt import Attempt, Context, Plan
from .bucket import AdaCubicBucket
from .closure import Habits, parts_of
from .graphs import GraphedCall, GraphedStep
from .region import Region
from .team import Team
from .units import Units

Cubic = TypeVar("Cubic", bound="AdaCubic")
Function = Callable[..., object]  # returns the loss, or calls its backward()
UNITS = {"relative": relative.UNITS, "absolute": paper.UNITS}
FOREIGN = {  # the options that only the other units have
    units: sorted({name for other in UNITS.values() for name in other.options} - {*units.options})
    for units in UNITS.values()
}
STALL_INTERVAL = 4  # steps between looks at the count of stalls
SMALL_LR = 0.01  # skorch's default, the largest that a library passes unasked
ONLY_IN_PAPER = (
    "AdaCubic does not take {}. The paper's algorithm, with its options, is "
    "AdaCubic.paper(params, ...); AdaCubic(params) needs none"
)


def _units(groups: Sequence[Group]) -> Units:
    if (name := common(groups, "units")) not in UNITS:
        raise ValueError(f"units must be 'relative' or 'absolute', not {name!r}")
    return UNITS[name]


def _refuse_foreign(names: Container[str], units: Units) -> None:
    for name in FOREIGN[units]:
        if name in names:
            if units is paper.UNITS:
                raise TypeError(f"AdaCubic.paper has no option {name!r}")
            raise TypeError(ONLY_IN_PAPER.format(f"the option {name!r}"))


class LastStep(NamedTuple):
    """What the last step did. All are tensors on the device, so reading one waits for it."""

    loss: Tensor  # before the step, without weight decay
    ratio: Tensor  # actual over predicted decrease; NaN if the step had no trial, or was skipped
    radius: Tensor  # that the step was solved for
    nu: Tensor  # the dual variable
    accepted: Tensor
    passes: Tensor  # over the parameters, that the dual solve took


class AdaCubic(FlatOptimizer[AdaCubicBucket]):
    """A trust-region method that sets its own step size, from scratch or in fine-tuning.

        loss = optimizer.step(lambda: criterion(model(x), y))

    Args:
        params: float32 or float64 tensors, (name, tensor) pairs, or groups. Groups may differ only
            in `lr` and `weight_decay`.
        lr: scales each step. Leave it at 1, or let a scheduler decay it from there.
        weight_decay: decoupled, and on the scale of AdamW's.
        trial_every: steps between ratio tests, which each cost a forward pass; or None for none.
        hessian_every: steps between estimates of the Hessian diagonal, which each cost a double
            backward pass; or None, which needs no second derivative.
        hessian_beta: the decay rate of the running average of those estimates.
        seed: of their probes. By default `torch.initial_seed()`.
        backend: "auto", "cuda", "triton", "cpu" or "reference".
    """

    FORMAT = checkpoint.Format("AdaCubic", (paper.from_version_1,))
    SKIP_MESSAGE = (
        "AdaCubic has skipped {} steps because the loss or its derivatives held NaN or inf, or a "
        "hyperparameter in a tensor was out of range; see optimizer.skipped"
    )
    _region: Region | None = None
    _steps: int  # the host's copy of the count, for hessian_every and trial_every
    _built_for: Schema | None = None
    _measured = False  # whether a step has fixed the sizes of the weights
    _pending: Attempt | None = None  # begun by accumulate()
    _ratio: Tensor | None = None  # of the latest trial

    def __init__(
        self,
        params: ParamsT,
        *positional: NoReturn,
        lr: Value = 1.0,
        weight_decay: float = 0.0,
        trial_every: int | None = 5,
        hessian_every: int | None = None,
        hessian_beta: float = 0.9,
        seed: int | None = None,
        backend: BackendName = "auto",
        **unknown: NoReturn,
    ) -> None:
        if positional:
            raise TypeError(ONLY_IN_PAPER.format("positional arguments after params"))
        _refuse_foreign(unknown, relative.UNITS)
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "units": "relative",
            "trial_every": trial_every,
            "hessian_every": hessian_every,
            "hessian_beta": hessian_beta,
        }
        self._construct(params, defaults, seed, backend, unknown)

    @classmethod
    def paper(
        cls: type[Cubic],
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
        hessian_every: int | None = 1,
        hessian_beta: float = 0.0,
        lr: Value = 1.0,
        weight_decay: float = 0.0,
        seed: int | None = None,
        backend: BackendName = "auto",
        **unknown: NoReturn,
    ) -> Cubic:
        """The paper's algorithm: each batch's gradient in a sphere, and a trial on every step.

        Args:
            eta1: the least ratio of actual to predicted decrease at which a step is kept.
            eta2: the least ratio at which the region grows.
            alpha1, alpha2: the factors by which `xi`, the cube of the radius, grows and shrinks.
            kappa_easy: the relative tolerance on the step's length.
            xi0, xi_min, xi_max: the first value of `xi`, and its bounds.
            hutchinson_iters: probes per estimate. Each costs a double backward pass.
            average_conv_kernel: averages the estimate over each convolution kernel's positions.
            lr: scales each accepted step. The paper has 1.
            weight_decay: adds `weight_decay / 2 * |x|^2` to the loss.

        The others are as for AdaCubic.
        """
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "units": "absolute",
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
        optimizer = cls.__new__(cls)
        optimizer._construct(params, defaults, seed, backend, unknown)  # noqa: SLF001
        return optimizer

    def _construct(
        self,
        params: ParamsT,
        defaults: Group,
        seed: int | None,
        backend: BackendName,
        unknown: Iterable[str],
    ) -> None:
        for name in unknown:
            why = (
                f" of the authors' code: {paper.NOT_NEEDED[name]}"
                if name in paper.NOT_NEEDED
                else ""
            )
            raise TypeError(f"AdaCubic does not take the argument {name!r}{why}")
        if seed is not None and not isinstance(seed, int):
            raise TypeError(f"seed must be an int or None, not {seed!r}")
        seed = torch.initial_seed() if seed is None else seed
        super().__init__(params, defaults, backend, seed=(seed ^ seed >> 32) & 0xFFFFFFFF)
        rates.warn_if_small(self.param_groups, SMALL_LR, "It sets its own step size, so pass lr=1")

    @eager
    def step(  # type: ignore[override]
        self, closure: Function | Sequence[Function] | GraphedCall | None = None
    ) -> Tensor:
        """Takes one step, and returns the loss that it started from.

        The closure returns the loss. It need not call `zero_grad()` and `backward()`, but may, as
        for `torch.optim.LBFGS`. A step with a trial calls it twice, with the same random numbers.

        To accumulate gradients, pass a list of closures, or call `accumulate` first. The losses are
        added up, and only one is differentiated at a time.
        """
        pending, graphed = self._pending, closure if isinstance(closure, GraphedCall) else None
        if pending and graphed:
            raise RuntimeError("a graphed step cannot follow accumulate(); call step() instead")
        functions = [] if graphed or (pending and closure is None) else parts_of(closure)
        region, plan = self._prepare()
        self._pending = None
        try:
            if graphed:
                attempt = graphed.step.run(graphed.inputs, plan, self._context())
            else:
                attempt = pending or Attempt(plan, self._context(), region)
                attempt.follow(plan)
                attempt.phases(functions).run()
            self._steps += 1
        except BaseException:  # the step may have been counted
            assert self._region
            self._steps = int(self._region.control.step)
            raise
        self._measured = True
        assert self._region
        if plan.settings.judged:
            self._ratio = self._region.control.ratio.clone()
        self._monitor.after_step(self._region.lead.home, self._skipped)
        if self._steps % STALL_INTERVAL == 0:
            self._region.monitor.after_step(
                self._region.lead.home, self._region.control.stalls.clone
            )
        return self._region.control.loss.to(attempt.loss_dtype, copy=True)

    @eager
    def accumulate(self, closure: Function) -> Tensor:
        """Adds a closure to the coming step, and returns its loss. `step()` then needs no closure.

        It is differentiated now. `step()` may call it again, so it must keep its own batch.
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

    def diagnostics(self) -> dict[str, Tensor]:
        """Scalars on the device, for a log. Only reading one waits for it.

        radius, passes: of the last step, as in `last_step`.
        ratio: actual over predicted decrease, at the latest trial.
        acceptance_rate: the share of all trials so far whose step was kept.
        skipped: steps that were dropped because of NaN or inf.

        One that has no value yet is NaN.
        """
        skipped, last = self.skipped, self.last_step
        unknown = torch.full_like(skipped, math.nan, dtype=torch.float64)
        control = self._region and self._region.control
        return {
            "radius": last.radius if last else unknown,
            "ratio": unknown if self._ratio is None else self._ratio,
            "acceptance_rate": control.acceptances / control.trials if control else unknown,
            "passes": last.passes if last else unknown,
            "skipped": skipped,
        }

    def _prepare(self) -> tuple[Region, Plan]:
        region = self._locate()
        if capturing(region.lead.home):
            raise RuntimeError(
                "a plain capture cannot replay dropout or vary its steps; use "
                "`step = optimizer.graphed(loss_function)`, then `step(x, y)`"
            )
        if not self._measured:
            self._measure_weights()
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
        settings = _units(self.param_groups).settings(first, self._steps)
        return Plan(settings, groups, bool(settings.summed and first["average_conv_kernel"]))

    def _check_groups(self, groups: Sequence[Group]) -> list[AdaCubicGroup]:
        units = _units(groups)
        for group in groups:
            _refuse_foreign(group, units)
        if units is paper.UNITS and "xi0" not in groups[0]:
            raise ValueError(ONLY_IN_PAPER.format("units='absolute'"))
        units.check(groups)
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
        return "units", *_units(self.param_groups).options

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
        return self._schema_of(self.param_groups)

    def _schema_of(self, groups: Sequence[Group]) -> Schema:
        return _units(groups[:1]).schema(groups[0])

    def _bucket_key(self, slot: Slot) -> Hashable:
        return super()._bucket_key(slot), id(self._schema())

    def _in_sync(self) -> bool:
        return super()._in_sync() and self._built_for is self._schema()

    def _make_buckets(self, members: list[list[Slot]]) -> list[AdaCubicBucket]:
        self._region = Region(members, self._schema(), self._fixed["backend"]) if members else None
        return self._region.buckets if self._region else []

    def _initial_state(self) -> Mapping[str, float]:
        initial = _units(self.param_groups).initial_state(self.param_groups[0])
        return {**initial, "seed": self._fixed["seed"]}

    def _rebuild(self) -> None:
        super()._rebuild()
        self._built_for, self._measured, self._ratio = self._schema(), False, None
        if self.defaults["units"] != (first := self.param_groups[0])["units"]:  # after a load
            kept = {k: v for k, v in self.defaults.items() if k not in FOREIGN[_units([first])]}
            self.defaults = kept | {name: first[name] for name in self._common_options()}
        if self._region:
            self._steps = self._first_step = int(self._region.control.step)
        self._measure_weights()

    def _measure_weights(self) -> None:
        for bucket in self._buckets if _units(self.param_groups) is relative.UNITS else ():
            relative.measure_weights(bucket)

    def _started(self) -> bool:
        return self._region is not None and bool(self._region.control.step)

    def _skipped(self) -> Tensor:
        assert self._region
        return self._region.control.skipped.clone()
