"""Averages one step's derivatives over ranks, beginning while the backward pass still runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..devices import upload
from ..records import GRADIENTS, PRODUCTS
from .bucket import AdaCubicBucket
from .derivatives import ByParameter
from .region import Region
from .undo import Undo

CHUNK_BYTES = 25 * 2**20  # as DDP's own buckets


@dataclass
class Chunk:
    """Neighbouring parameters' part of a scratch buffer."""

    values: Tensor
    params: Sequence[Tensor]
    awaited: set[Tensor] = field(default_factory=set)


def _chunks(bucket: AdaCubicBucket) -> list[Chunk]:
    """From the last parameter to the first, as gradients tend to come."""
    chunks, last, end = [], len(bucket.slots), bucket.tiling.size
    for i in reversed(range(last)):
        start = bucket.tiling.entries[i].offset
        if i == 0 or (end - start) * bucket.dtype.itemsize >= CHUNK_BYTES:
            chunks.append(Chunk(bucket.args.scratch[start:end], bucket.table.params[i:last]))
            last, end = i, start
    return chunks


class Average:
    """Every rank sends the same chunks in the same order, however early it has each of them."""

    def __init__(self, region: Region, group: Any) -> None:
        self._region, self._group, self._share = region, group, 1 / group.size()
        self._chunks = [chunk for bucket in region.buckets for chunk in _chunks(bucket)]
        self._taken: set[Tensor] = set()
        self._sent: list[Any] = []

    def follow_backward(self, earlier: ByParameter, undo: Undo) -> None:
        """Sends each chunk once the coming backward pass has completed its gradients."""
        for chunk in self._chunks:
            chunk.awaited = {param for param in chunk.params if param.requires_grad}
            for param in chunk.awaited:
                hook = partial(self._arrive, chunk, param, earlier.get(param))
                undo.append(param.register_hook(hook).remove)

    def _arrive(self, chunk: Chunk, param: Tensor, earlier: Tensor | None, new: Any) -> None:
        if (
            new is None or new.layout != torch.strided
        ):  # left to gradients(), which refuses sparse ones
            return
        self._take(param, new if earlier is None else earlier + new)
        chunk.awaited.discard(param)
        while len(self._sent) < len(self._chunks) and not self._chunks[len(self._sent)].awaited:
            self._send_next()

    def _take(self, param: Tensor, gradient: Tensor) -> None:
        torch.mul(gradient.detach(), self._share, out=self._region.probe_of[param])
        self._taken.add(param)

    def _send_next(self) -> None:
        chunk = self._chunks[len(self._sent)]
        for param in chunk.params:
            if param not in self._taken:  # another rank may have one
                self._region.probe_of[param].zero_()
        self._sent.append(dist.all_reduce(chunk.values, group=self._group, async_op=True))

    def products(self, summed: bool) -> None:
        """Call it before `gradients`, since a product may be a view of the probe."""
        for bucket in self._region.buckets:
            flat = bucket.args.sample
            if not summed:
                flat = torch.zeros_like(bucket.args.scratch)
                views = [bucket.job.view(flat, i) for i in range(len(bucket.slots))]
                for view, product in zip(views, bucket.table.operands[PRODUCTS], strict=True):
                    if product is not None:
                        view.copy_(product)
                bucket.table.point(PRODUCTS, [*views])
            dist.all_reduce(flat.mul_(self._share), group=self._group)

    def gradients(self) -> None:
        """Points the tables at the mean of the gradients that they point to."""
        region = self._region
        for bucket in region.buckets:
            table = bucket.table
            for param, gradient in zip(table.params, table.operands[GRADIENTS], strict=True):
                if gradient is not None and param not in self._taken:
                    self._take(param, gradient)
            table.point(GRADIENTS, [region.probe_of[param] for param in table.params])
        while len(self._sent) < len(self._chunks):
            self._send_next()
        for work in self._sent:
            work.wait()

    def loss_and_users(self) -> None:
        """Call it once the tables are sent. A parameter takes part if any rank has its gradient."""
        buckets, loss = self._region.buckets, self._region.control.loss
        flags = [param in self._taken for bucket in buckets for param in bucket.table.params]
        summary = upload(torch.tensor([0, *flags], dtype=loss.dtype, device="cpu"), loss.device, [])
        torch.mul(loss, self._share, out=summary[0])
        dist.all_reduce(summary, group=self._group)
        loss.copy_(summary[0])
        counts = summary[1:].split([len(bucket.slots) for bucket in buckets])
        for bucket, users in zip(buckets, counts, strict=True):
            bucket.table.addresses(GRADIENTS).mul_((users > 0).to(bucket.home))
