"""AdaCubic's whole step as CUDA graphs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .attempt import Attempt, Phases, Plan
from .recorder import Recorder, recorder_for
from .region import Region

if TYPE_CHECKING:
    from .optimizer import AdaCubic


@dataclass
class Recording:
    inputs: list[Tensor]
    attempt: Attempt  # keeps alive what the graphs read
    phases: Phases


class GraphedStep:
    """See `AdaCubic.graphed`.

    The step is three graphs, so that between them the host can rewind the generator and replay the
    dropout masks. Each kind of step runs eagerly once, and is captured when it comes again.
    """

    def __init__(self, optimizer: "AdaCubic", function: Callable[..., Tensor]) -> None:
        self._optimizer, self._function = optimizer, function
        self._modules: list[nn.Module] = []
        self._baked: object = None
        self._recorder: Recorder | None = None
        self._recordings: dict[Hashable, Recording | None] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not all(isinstance(tensor, Tensor) for tensor in inputs):
            raise TypeError(
                "a graphed step takes only tensors, since a graph cannot see other values"
            )
        return self._optimizer.step(GraphedCall(self, inputs))

    def run(self, inputs: tuple[Tensor, ...]) -> Attempt:
        optimizer = self._optimizer
        region, plan = optimizer._locate(), optimizer._plan()
        if (baked := self._baked_values(region, plan)) != self._baked:
            self._baked, self._recordings = baked, {}
            self._recorder = recorder_for(region.lead.device)
        if self._recorder is None:
            attempt = self._attempt(inputs)
            attempt.phases().run(region)
            return attempt

        kind = plan.settings.probes, *((t.shape, t.dtype, t.stride()) for t in inputs)
        if kind not in self._recordings:
            attempt = self._attempt(tuple(t.to(region.lead.device) for t in inputs))
            self._recorder.warm_up(lambda: attempt.phases().run(region))
            self._modules = list(attempt.closure.modules)
            self._baked = self._baked_values(optimizer._locate(), plan)
            self._recordings[kind] = None
            return attempt
        recording = self._recordings[kind] or self._record(inputs, self._recorder)
        self._recordings[kind] = recording
        for static, tensor in zip(recording.inputs, inputs, strict=True):
            static.detach().copy_(tensor, non_blocking=True)
        recording.phases.run(region)
        torch.autograd.graph.increment_version(recording.attempt.moved)
        torch.clear_autocast_cache()
        return recording.attempt

    def _attempt(self, inputs: Any) -> Attempt:
        function, optimizer = self._function, self._optimizer
        return Attempt(lambda: function(*inputs), optimizer._plan(), optimizer._locate)

    def _record(self, inputs: tuple[Tensor, ...], recorder: Recorder) -> Recording:
        region = self._optimizer._locate()
        if len(region.devices) > 1 or region.seeded_from is not None:
            raise RuntimeError("a graphed step needs one GPU and no DDP; call step() instead")
        static = [
            t.detach().to(region.lead.device, copy=True).requires_grad_(t.requires_grad)
            for t in inputs
        ]
        attempt = self._attempt(static)
        return Recording(static, attempt, Phases(*map(recorder.capture, attempt.phases())))

    def _baked_values(self, region: Region, plan: Plan) -> object:
        """What a graph takes for granted. When any of it changes, the graphs are made again."""
        return (
            self._optimizer._generation,
            plan.settings._replace(probes=0),
            plan.average_conv_kernel,
            [id(value) if isinstance(value, Tensor) else value for value in plan.groups],
            [param.requires_grad for param in region.probe_of],
            [module.training for module in self._modules],
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        )


@dataclass
class GraphedCall:
    """Passed to `step` in place of a closure, so that hooks and schedulers see the step."""

    step: GraphedStep
    inputs: tuple[Tensor, ...]
