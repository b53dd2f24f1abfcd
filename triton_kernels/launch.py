"""Launches the kernels. Each takes, by name, the parts of a bucket's arguments that it needs."""

from typing import Any

import torch
import triton.language as tl

from adacn_cuda.backends.interface import Launch

from . import adacn, adacn_scalars, adacubic, adacubic_scalars

MODULES = {"adacn": (adacn_scalars, adacn), "adacubic": (adacubic_scalars, adacubic)}


def kernel_of(name: str) -> Any:
    optimizer, _, short = name.partition("_")
    scalars, tiles = MODULES[optimizer]
    return getattr(scalars, short, None) or getattr(tiles, short)


def options_of(name: str) -> dict[str, Any]:
    """AdaCubic holds a whole tile in registers, so it spreads it over more threads."""
    return {"num_warps": 8 if name.startswith("adacn") else 16, "enable_fp_fusion": True}


def arguments(bucket: Any) -> dict[str, Any]:
    """Everything but the table. The constants depend only on dtypes and scope, never on shapes."""
    return bucket.args._asdict() | {
        "W": getattr(tl, str(bucket.dtype).removeprefix("torch.")),
        "PACK": 16 // max(bucket.dtype.itemsize, bucket.state_dtype.itemsize),
    }


def bind(bucket: Any) -> Launch:
    known, calls = arguments(bucket), {}
    for name in bucket.blocks:
        kernel = kernel_of(name)
        calls[name] = (
            kernel,
            [known[arg] for arg in kernel.arg_names if arg != "table"],
            options_of(name),
        )
    device = bucket.device.index if bucket.device.type == "cuda" else -1

    def launch(bucket: Any, name: str, blocks: int) -> None:
        kernel, args, options = calls[name]
        table = [bucket.table.sent] if kernel.arg_names[0] == "table" else []
        with torch.cuda.device(device):
            kernel[(blocks,)](*table, *args, **options)

    return launch
