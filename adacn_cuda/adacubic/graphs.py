"""AdaCubic's whole step as CUDA graphs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import upload
from ..records import AdaCubicGroup
from .attempt import Attempt, Context, Phases, Plan
from .randomness import Draws
from .recorder import Recorder, recorder_for
from .region import Region


@dataclass
class Recording:
    inputs: list[Tensor]
    attempt: Attempt  # keeps alive what the graphs read
    phases: Phases


class GraphedStep:
    """See `AdaCubic.graphed`.

    A step with a trial is three graphs, so that between them the host can rewind the generator and
    replay the dropout masks. Each kind of step runs eagerly once, and is captured the next time.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, function: Callable[..., Tensor]) -> None:
        self._optimizer: Any = optimizer
        self._function = function
        self._modules: list[nn.Module] = []
        self._baked: object = None
        self._recorder: Recorder | None = None
        self._recordings: dict[Hashable, Recording | None] = {}
        self._groups = torch.empty(0)  # their records, where the graphs read them

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not all(isinstance(tensor, Tensor) for tensor in inputs):
            raise TypeError(
                "a graphed step takes only tensors, since a graph cannot see other values"
            )
        return self._optimizer.step(GraphedCall(self, inputs))

    def run(self, inputs: tuple[Tensor, ...], plan: Plan, context: Context) -> Attempt:
        region = context.locate()
        device = region.lead.device
        if (baked := self._baked_values(region, plan)) != self._baked:
            self._baked, self._recordings = baked, {}
            self._recorder = recorder_for(device)
            shape = len(plan.groups), len(AdaCubicGroup._fields)
            self._groups = torch.empty(shape, dtype=torch.float64, device=region.lead.home)
        if self._recorder is None:
            attempt = Attempt(plan, context, region)
            attempt.phases([partial(self._function, *inputs)]).run()
            return attempt

        kind = (
            plan.settings.probes,
            plan.settings.judged,
            *((t.shape, t.dtype, t.stride()) for t in inputs),
        )
        if kind not in self._recordings:
            attempt = Attempt(plan, context, region)
            function = partial(self._function, *(t.to(device) for t in inputs))
            self._recorder.warm_up(attempt.phases([function]).run)
            attempt.closure.modules.recall()  # which a step with no trial has not needed
            self._modules = list(attempt.closure.modules.found.values())
            self._baked = self._baked_values(context.locate(), plan)
            self._recordings[kind] = None
            return attempt
        recording = self._recordings[kind] or self._record(inputs, plan, context, self._recorder)
        self._recordings[kind] = recording
        self._send_groups(plan)
        for static, tensor in zip(recording.inputs, inputs, strict=True):
            static.detach().copy_(tensor, non_blocking=True)
        draws = Draws(region.devices, context.habits.sharing) if plan.settings.judged else None
        recording.phases.run(draws)
        torch.autograd.graph.increment_version(recording.attempt.moved)
        torch.clear_autocast_cache()
        return recording.attempt

    def _send_groups(self, plan: Plan) -> None:
        """In stream order, so the next replay follows any scheduler, and none in flight does."""
        values = [value for group in plan.groups for value in group]
        late = {i: v for i, v in enumerate(values) if isinstance(v, Tensor) and not v.is_cpu}
        known = [0.0 if i in late else float(value) for i, value in enumerate(values)]
        host, flat = torch.tensor(known, dtype=torch.float64, device="cpu"), self._groups.view(-1)
        flat.copy_(upload(host, flat.device, []))
        for i, value in late.items():
            flat[i].copy_(value.detach().reshape(()))

    def _record(
        self,
        inputs: tuple[Tensor, ...],
        plan: Plan,
        context: Context,
        recorder: Recorder,
    ) -> Recording:
        region = context.locate()
        if len(region.devices) > 1 or region.seeded_from is not None:
            raise RuntimeError("a graphed step needs one GPU and no DDP; call step() instead")
        static = [
            t.detach().to(region.lead.device, copy=True).requires_grad_(t.requires_grad)
            for t in inputs
        ]
        attempt = Attempt(plan._replace(groups=self._groups), context, region)
        phases = attempt.phases([partial(self._function, *static)])
        return Recording(static, attempt, Phases(*recorder.capture([*filter(None, phases)])))

    def _baked_values(self, region: Region, plan: Plan) -> object:
        """What a graph takes for granted. When any of it changes, the graphs are made again."""
        return (
            region,
            [bucket.table.moves for bucket in region.buckets],
            plan.settings._replace(probes=0, judged=0),
            plan.average_conv_kernel,
            len(plan.groups),
            [param.requires_grad for param in region.probe_of],
            [module.training for module in self._modules],
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        )


@dataclass
class GraphedCall:
    """Passed to `step` in place of a closure, so that hooks and schedulers see the step."""

    step: GraphedStep
    inputs: tuple[Tensor, ...]
