"""Builds adacn_cuda._C: the CPU kernels, and the CUDA kernels if there is an nvcc.

ADACN_NVCC   the compiler to use, or "none". By default pip's own copy, else the one on PATH.
ADACN_ARCHS  compute capabilities, such as "90" or "80 90". By default, all from 75 on.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Without errno, sqrt vectorizes. No vector crosses a library boundary, so their ABI is no concern.
CXX_FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-fno-math-errno", "-Wno-psabi"]
# OpenMP shares torch's runtime. The rest lets GCC move uniform branches out of the long loops.
CPU_FLAGS = ["-fopenmp", "--param=max-unswitch-insns=400", "--param=max-unswitch-level=5"]
CPU_FLAGS = CPU_FLAGS if sys.platform == "linux" else []
INSTRUCTION_SETS = {"baseline": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": "-mavx2 -mfma", "avx512": "-march=skylake-avx512 -mtune=generic"}


def package_dirs(name: str) -> list[Path]:
    spec = find_spec(name)
    return [Path(path) for path in spec.submodule_search_locations or []] if spec else []


def include_dirs() -> list[str]:
    """pybind11 and dlpack.h. An offline build finds both among torch's headers."""
    packages = ("pybind11", "tvm_ffi", "torch")
    return [str(root / "include") for name in packages for root in package_dirs(name)]


def find_nvcc() -> str | None:
    if choice := os.environ.get("ADACN_NVCC"):
        return None if choice == "none" else choice
    from_pip = (shutil.which(root / "cu13" / "bin" / "nvcc") for root in package_dirs("nvidia"))
    return next(filter(None, from_pip), None) or shutil.which("nvcc")


def architecture_flags(nvcc: str) -> list[str]:
    """Machine code for the first GPU of each generation, which its later ones run too, and PTX."""
    archs = sorted(map(int, re.findall(r"\d+", os.environ.get("ADACN_ARCHS", ""))))
    if not archs:
        listed = subprocess.check_output([nvcc, "--list-gpu-code"], text=True)
        known = map(int, re.findall(r"sm_(\d+)", listed))
        archs = sorted({arch for arch in known if arch == 75 or (arch > 75 and arch % 10 == 0)})
    flags = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]
    return [*flags, f"-gencode=arch=compute_{archs[-1]},code=compute_{archs[-1]}"]


def runtime_dirs(nvcc: str) -> list[str]:
    """Where this nvcc's libcudart_static.a is. pip's copy has it in lib/."""
    plan = subprocess.run([nvcc, "--dryrun", "x.cu"], capture_output=True, text=True, check=True)
    (top,) = re.findall(r"^#\$ TOP=(.*)$", plan.stderr, re.MULTILINE)
    return [*re.findall(r'"-L([^"]+)"', plan.stderr), f"{top}/lib"]


class Build(build_ext):
    def compile_cpu(self, isa: str) -> str:
        flags = [*CXX_FLAGS, *CPU_FLAGS, *INSTRUCTION_SETS[isa].split(), f"-Dcubic={isa}"]
        folder = os.path.join(self.build_temp, isa)
        return self.compiler.compile(["csrc/cpu/kernels.cpp"], folder, extra_postargs=flags)[0]

    def compile_cuda(self, nvcc: str) -> str:
        result = os.path.join(self.build_temp, "cuda.o")
        command = [nvcc, "-std=c++17", "-O3", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"]
        command += [*architecture_flags(nvcc), "-c", "csrc/cuda/launch.cu", "-o", result]
        subprocess.run(command, check=True)
        return result

    def build_extension(self, ext: Extension) -> None:
        os.makedirs(self.build_temp, exist_ok=True)
        with ThreadPoolExecutor() as pool:
            # The baseline is linked first, so its copy of any inline library function is kept.
            objects = [pool.submit(self.compile_cpu, isa) for isa in INSTRUCTION_SETS]
            if nvcc := find_nvcc():
                objects.append(pool.submit(self.compile_cuda, nvcc))
                ext.define_macros.append(("WITH_CUDA", None))
                ext.library_dirs += runtime_dirs(nvcc)
                ext.libraries += ["cudart_static", "dl", "rt"]  # so it imports without a driver
            else:
                print("adacn-cuda: no nvcc, so GPUs will use the Triton kernels", file=sys.stderr)
            ext.extra_objects += [each.result() for each in objects]
        self.force = True  # the choice of nvcc may have changed
        super().build_extension(ext)


setup(
    cmdclass={"build_ext": Build},
    ext_modules=[
        Extension(
            "adacn_cuda._C",
            ["csrc/module.cpp", "csrc/cpu/launch.cpp"],
            include_dirs=include_dirs(),
            extra_compile_args=CXX_FLAGS,
            extra_link_args=CPU_FLAGS[:1],
            language="c++",
        )
    ],
)
