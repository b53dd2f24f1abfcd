"""Builds adacn_cuda._C: the CPU kernels, and the CUDA kernels if there is an nvcc.

ADACN_NVCC   the compiler to use, or "none". By default pip's own copy, else the one on PATH.
ADACN_ARCHS  compute capabilities, such as "90" or "80 90". By default, all from 75 on.
"""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The last two let sqrt and selects vectorize. Neither changes a result.
CXX_FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden"]
CXX_FLAGS += ["-fno-math-errno", "-fno-trapping-math"]
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
HEADERS = sorted(str(path) for path in Path("csrc").rglob("*") if path.suffix in (".h", ".cuh"))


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
    """Where this nvcc's libcudart_static.a is. pip's copy has lib/, where its profile says lib64/."""
    plan = subprocess.run([nvcc, "--dryrun", "x.cu"], capture_output=True, text=True, check=True)
    (top,) = re.findall(r"^#\$ TOP=(.*)$", plan.stderr, re.MULTILINE)
    return [*re.findall(r'"-L([^"]+)"', plan.stderr), f"{top}/lib"]


class Build(build_ext):
    def build_extension(self, ext: Extension) -> None:
        nvcc = find_nvcc()
        if nvcc is None:
            print("adacn-cuda: no nvcc, so GPUs will use the Triton kernels", file=sys.stderr)
            return super().build_extension(ext)

        kernels = Path(self.build_temp, "cuda_launch.o")
        kernels.parent.mkdir(parents=True, exist_ok=True)
        command = [nvcc, "-std=c++17", "-O3", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"]
        command += [*architecture_flags(nvcc), "-c", "csrc/cuda/launch.cu", "-o", str(kernels)]
        ext.define_macros.append(("WITH_CUDA", None))
        ext.library_dirs += runtime_dirs(nvcc)
        ext.libraries += ["cudart_static", "dl", "rt"]  # static, so it imports without a driver
        with ThreadPoolExecutor() as pool:
            compiled = pool.submit(subprocess.run, command, check=True)
            ext.extra_objects += self.compiler.compile(
                [ext.sources.pop()], self.build_temp, extra_postargs=ext.extra_compile_args
            )
            compiled.result()
        ext.extra_objects.append(str(kernels))
        self.force = True
        super().build_extension(ext)


setup(
    cmdclass={"build_ext": Build},
    ext_modules=[
        Extension(
            "adacn_cuda._C",
            ["csrc/module.cpp", "csrc/cpu/launch.cpp"],
            depends=HEADERS,
            include_dirs=include_dirs(),
            extra_compile_args=CXX_FLAGS + OPENMP,
            extra_link_args=OPENMP,
            language="c++",
        )
    ],
)
