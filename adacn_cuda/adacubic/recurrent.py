"""Recurrent layers, unrolled in time.

cuDNN's have no second derivative, and keep their dropout's state where it cannot be rewound. torch
can only turn cuDNN off for the whole process.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CELLS: dict[Any, Any] = {
    torch.lstm: torch.lstm_cell,
    torch.gru: torch.gru_cell,
    torch.rnn_tanh: torch.rnn_tanh_cell,
    torch.rnn_relu: torch.rnn_relu_cell,
}


class Call(NamedTuple):
    """The arguments of any of those operations, for a packed sequence or a padded one."""

    input: Tensor
    batch_sizes: Tensor | None
    state: Tensor | Sequence[Tensor]
    weights: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool = False

    @classmethod
    def of(cls, args: Sequence[Any]) -> "Call":
        padded = isinstance(args[3], bool)
        return cls(args[0], None, *args[1:]) if padded else cls(*args)

    @property
    def drops(self) -> bool:
        return self.training and self.dropout > 0 and self.layers > 1


def takes_cudnn(call: Call) -> bool:
    return call.input.is_cuda and torch.backends.cudnn.is_acceptable(call.input)


def unrolled(operation: Any, call: Call) -> tuple[Tensor, ...]:
    """The output, and each part of the last state."""
    x = call.input.transpose(0, 1) if call.batch_first else call.input
    sizes = None if call.batch_sizes is None else call.batch_sizes.tolist()
    first = [call.state] if isinstance(call.state, Tensor) else call.state
    directions = 1 + call.bidirectional
    count = len(call.weights) // (call.layers * directions)
    last: list[list[Tensor]] = []
    for layer in range(call.layers):
        if layer and call.drops:
            x = F.dropout(x, call.dropout)
        steps, outputs = x.unbind() if sizes is None else x.split(sizes), []
        for order in (1, -1)[:directions]:
            i = len(last)
            weights = list(call.weights[i * count : (i + 1) * count])
            projection = weights.pop() if count % 2 else None
            start = [part[i] for part in first]
            hidden, state = _sweep(CELLS[operation], steps[::order], start, weights, projection)
            outputs.append((torch.stack if sizes is None else torch.cat)(hidden[::order]))
            last.append(state)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if call.batch_first else x, *map(torch.stack, zip(*last, strict=True))


def _sweep(
    cell: Any,
    steps: Sequence[Tensor],
    state: list[Tensor],
    weights: list[Tensor],
    projection: Tensor | None,
) -> tuple[list[Tensor], list[Tensor]]:
    hidden, batch = [], len(state[0])
    for x in steps:
        rows = x.shape[0]  # of the sequences that are this long
        new = state if rows == batch else [part[:rows] for part in state]
        if projection is not None:
            new = _projected_lstm_cell(x, new, weights, projection)
        else:
            new = list(cell(x, new, *weights)) if len(new) == 2 else [cell(x, *new, *weights)]
        hidden.append(new[0])
        if rows != batch:
            new = [torch.cat([part, old[rows:]]) for part, old in zip(new, state, strict=True)]
        state = new
    return hidden, state


def _projected_lstm_cell(
    x: Tensor, state: list[Tensor], weights: list[Tensor], projection: Tensor
) -> list[Tensor]:
    gates = F.linear(x, *weights[0::2]) + F.linear(state[0], *weights[1::2])
    enter, keep, candidate, show = gates.chunk(4, 1)
    memory = keep.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return [F.linear(show.sigmoid() * memory.tanh(), projection), memory]
