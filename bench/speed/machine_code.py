"""What AdaCN's CUDA update does for a whole row, read from its sm_90 machine code.

These are static counts along one path through the code. They need nvcc and no GPU.
"""

import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from adacn_cuda.flat.tiling import ROUNDS

CSRC = Path(__file__).parents[2] / "csrc"
HELD = 16  # elements a thread
ROOTS = HELD + 4  # after the first sum: one for each element, and those of the row's size
TYPES = {"float32": ("float", 4), "bfloat16": ("BFloat16", 2), "float8": ("E4M3", 1)}
VARIANTS = [
    *(("float32", state) for state in TYPES),
    ("bfloat16", "bfloat16"),
    ("bfloat16", "float8"),
]
LINE = re.compile(r"^(\.L_\w+):|\*/\s+(.*?)\s*;\s+/\* 0x\w+ \*/\s+/\* 0x(\w+) \*/", re.MULTILINE)


class Instruction(NamedTuple):
    text: str
    sets: int  # the scoreboard that marks its result as pending
    awaits: int  # a mask of scoreboards
    jump: int | None
    ends: bool  # whether the next one is never run after it


class Way(NamedTuple):
    missing: int  # minus the stores, barriers and shuffles on it
    length: int
    at: int
    before: "Way | None"


def parse(listing: str) -> list[Instruction]:
    labels: dict[str, int] = {}
    found: list[tuple[str, int]] = []
    for label, text, word in LINE.findall(listing):
        if label:
            labels[label] = len(found)
        else:
            found.append((text, int(word, 16) >> 41))
    code = []
    for text, control in found:
        target = re.search(r"\bBRA\b.*`\((.*)\)", text)
        ends = re.match(r"BRA `|EXIT|RET", text) is not None
        jump = labels[target[1]] if target else None
        code.append(Instruction(text, control >> 5 & 7, control >> 11 & 63, jump, ends))
    return code


def _edges(code: list[Instruction]) -> tuple[dict[int, list[int]], set[tuple[int, int]]]:
    """What may follow each instruction, in topological order; and the jumps that close a loop."""
    forward: dict[int, list[int]] = {}
    loops: set[tuple[int, int]] = set()
    open_: set[int] = set()
    stack = [(0, False)]
    while stack:
        at, leaving = stack.pop()
        each = code[at]
        following = [at + 1] * (not each.ends) + ([] if each.jump is None else [each.jump])
        if leaving:
            open_.remove(at)
            forward[at] = [to for to in following if (at, to) not in loops]
        elif at not in forward and at not in open_:
            open_.add(at)
            loops |= {(at, to) for to in following if to in open_}
            stack += [(at, True), *((to, False) for to in following)]
    return dict(reversed(forward.items())), loops


def main_path(code: list[Instruction], wide_loads: int) -> list[int]:
    """The shortest way with these loads, and all the math, stores, barriers and shuffles."""
    ways: dict[int, dict[tuple[int, int], Way]] = defaultdict(dict)
    ways[0][0, -1], whole = Way(0, 0, 0, None), []
    for at, following in _edges(code)[0].items():
        text = code[at].text
        wanted = re.search(r"STG.E.128|BAR.SYNC|SHFL", text) is not None
        for (loads, roots), before in ways.pop(at, {}).items():
            counted = ("SHFL" if roots < 0 else "MUFU.RSQ") in text  # -1 until the first sum
            key = loads + _loads_a_pack(text), min(roots + counted, ROOTS)
            way = Way(before.missing - wanted, before.length + 1, at, before)
            if "EXIT" in text and key == (wide_loads, ROOTS):
                whole.append(way)
            for to in following if key[0] <= wide_loads else ():
                if key not in ways[to] or way[:2] < ways[to][key][:2]:
                    ways[to][key] = way
    path, last = [], min(whole, key=lambda way: way[:2])
    while last.before:
        path.append(last.at)
        last = last.before
    return path[::-1]


def _loads_a_pack(text: str) -> bool:
    return text.startswith("@") and "LDG.E.128" in text


def per_element(code: list[Instruction], path: list[int]) -> float:
    """A tile of a large tensor runs the outermost loop on the path ROUNDS times."""
    place = {at: i for i, at in enumerate(path)}
    loops = _edges(code)[1]
    inside = max(
        place[end] - place[start] + 1 for end, start in loops if {start, end} <= place.keys()
    )
    return (len(path) + (ROUNDS - 1) * inside) / (HELD * ROUNDS)


def waits_between_loads(path: list[Instruction]) -> int:
    """How often a load of the row is waited for before its last 16-byte load has been issued."""
    wide = [at for at, each in enumerate(path) if _loads_a_pack(each.text)]
    pending = waits = 0
    for each in path[wide[0] : wide[-1] + 1]:
        if pending & each.awaits:
            waits, pending = waits + 1, pending & ~each.awaits
        if "LDG" in each.text and each.sets < 7:
            pending |= 1 << each.sets
    return waits


def disassemble() -> dict[tuple[str, str], list[Instruction]]:
    from triton import knobs

    kernels = (
        f'extern "C" __global__ void __launch_bounds__(kThreads, 2) {w}_{s}('
        f"const __grid_constant__ adacn::Args args) {{ cuda::Block block{{blockIdx.x}}; "
        f"adacn::Update<{TYPES[w][0]}, {TYPES[w][0]}, {TYPES[s][0]}>::run(block, args); }}\n"
        for w, s in VARIANTS
    )
    with tempfile.TemporaryDirectory() as folder:
        source = '#include "cuda/kernel.cuh"\nusing namespace fused;\n' + "".join(kernels)
        Path(folder, "update.cu").write_text(source)
        command = ["nvcc", "-std=c++17", "-O3", "-arch=sm_90", "-cubin", f"-I{CSRC}", "update.cu"]
        subprocess.run(command, cwd=folder, check=True)
        command = [knobs.nvidia.nvdisasm.path, "-c", "-hex", "update.cubin"]
        listing = subprocess.check_output(command, cwd=folder, text=True)
    parts = {part.split()[0]: part for part in listing.split("//--------------------- .text.")[1:]}
    return {(w, s): parse(parts[f"{w}_{s}"]) for w, s in VARIANTS}


def measure(*_: object) -> Iterator[dict[str, object]]:
    for (weights, state), code in disassemble().items() if shutil.which("nvcc") else ():
        size = TYPES[weights][1]
        path = main_path(code, size * (5 if state == weights else 2))
        yield {
            "weights": weights,
            "state": state,
            "static instructions an element": round(per_element(code, path)),
            "waits between loads": waits_between_loads([code[at] for at in path]),
        }
