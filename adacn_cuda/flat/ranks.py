"""The other processes of a job."""

import enum
import time
from collections import Counter

import torch
import torch.distributed as dist
from torch import Tensor

PATIENCE = 30.0  # seconds
_meetings: Counter[int] = Counter()  # that all ranks came to, by the job's default group


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def all_reduce(tensor: Tensor, group: "dist.ProcessGroup") -> None:
    """Sums in place, by way of another device if the group cannot reach this one."""
    reachable = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    moved = tensor if tensor.device.type in reachable else tensor.to(torch.device(reachable[0]))
    dist.all_reduce(moved, group=group)
    if moved is not tensor:
        tensor.copy_(moved)


class Peers(enum.Enum):
    SAME = enum.auto()
    DIFFERENT = enum.auto()
    ABSENT = enum.auto()


def meet(fingerprint: str) -> Peers:
    """Compares a fingerprint with those of the ranks that also come within PATIENCE.

    It goes through the job's store, since a collective would hang if some rank never came.
    """
    world = dist.group.WORLD
    assert world is not None
    store, meeting = world.get_group_store(), f"adacn_cuda/{_meetings[id(world)]}"
    alike, present = f"{meeting}/{fingerprint}", f"{meeting}/present"
    store.add(alike, 1)
    count, deadline = store.add(present, 1), time.monotonic() + PATIENCE
    while count < world.size() and time.monotonic() < deadline:
        time.sleep(0.005)
        count = store.add(present, 0)
    same = store.add(alike, 0)
    if count >= world.size():
        _meetings[id(world)] += 1
    else:  # leaves the meeting to whichever optimizer asks next, as others may be doing too
        count = min(count, store.add(present, -1) + 1)
        store.add(alike, -1)
    return Peers.DIFFERENT if same < count else Peers.SAME if count > 1 else Peers.ABSENT
