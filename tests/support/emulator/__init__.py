"""A backend that runs the CUDA kernels' source on CPU fibers."""

import ctypes
import functools
import hashlib
import subprocess
from pathlib import Path

from filelock import FileLock

from adacn_cuda.backends import native

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
# A misaligned 16-byte access traps, as it does on a GPU.
FLAGS = (
    "-std=c++17 -O1 -shared -fPIC -fvisibility=hidden -fno-gnu-unique -fno-strict-aliasing "
    "-fcf-protection=none -fsanitize=alignment -fsanitize-undefined-trap-on-error -DUNROLL="
)


def build(csrc):
    sources = sorted([*csrc.rglob("*.*h"), *HERE.glob("*.h"), HERE / "launch.cpp"])
    digest = hashlib.sha256(FLAGS.encode() + b"".join(map(Path.read_bytes, sources))).hexdigest()
    library = ROOT / "build" / "emulator" / f"{digest[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(".partial")
            command = ["c++", *FLAGS.split(), f"-I{csrc}", HERE / "launch.cpp", "-o", partial]
            subprocess.run(command, check=True)
            partial.rename(library)
    return library


@functools.cache
def load(device, csrc=ROOT / "csrc"):
    launch = ctypes.PyDLL(str(build(csrc))).launch
    launch.argtypes = [ctypes.c_char_p] * 4 + [ctypes.c_int64] * 3
    launch.restype = ctypes.c_char_p

    def call(passes, dtypes, args, table):
        for name, blocks in passes:
            if error := launch(*map(str.encode, (name, *dtypes)), blocks, args, table):
                raise RuntimeError(error.decode())

    return native.backend("emulated", call)
