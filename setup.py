"""Builds adacn_cuda._C with ninja: the CPU kernels, and the CUDA kernels if there is an nvcc.

ADACN_NVCC   the compiler to use, or "none". By default pip's own copy, else the one on PATH.
ADACN_ARCHS  compute capabilities, such as "90" or "80 90". By default, all from 75 on.

An install leaves out what does not compile, and says why in a note that the package shows at run
time, since pip hides a build's output. A build in place is a developer's, and stops at an error.
"""

import copy
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

FOLDER = Path("build/native")  # not setuptools' own, which an editable install throws away
NOTE = "_build_note.txt"
RULES = f"""builddir = {FOLDER}
rule compile
  command = $compiler -MD -MF $out.d -c $in -o $out
  description = Compiling $out
  depfile = $out.d
  deps = gcc
"""

# Without errno, sqrt vectorizes. No vector crosses a library boundary, so their ABI is no concern.
CXX_FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-fno-math-errno", "-Wno-psabi"]
# OpenMP shares torch's runtime. The rest lets GCC move uniform branches out of the long loops, and
# keep structures of vectors in registers.
CPU_FLAGS = ["-fopenmp", "--param=max-unswitch-insns=400", "--param=max-unswitch-level=5"]
CPU_FLAGS += ["--param=sra-max-scalarization-size-Ospeed=4096"]
CPU_FLAGS = CPU_FLAGS if sys.platform == "linux" else []
CUDA_FLAGS = ["-std=c++17", "-O3", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"]
INSTRUCTION_SETS = {"baseline": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {
        "avx2": "-mavx2 -mfma -mf16c",
        "avx512": "-march=skylake-avx512 -mtune=generic",
    }


def run(*command: str, show: bool = False) -> str:
    """What a tool prints. If it fails, the error quotes its first complaint."""
    lines = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            if show:
                print(line, end="", file=sys.stderr, flush=True)
    if process.returncode:
        errors = [line for line in lines if re.search(r"\b(error|fatal)\b ?[: ]", line)]
        said = (errors or lines or [f"exit status {process.returncode}"])[0]
        raise CompileError(f"{Path(command[0]).name}: {said.strip()[:300]}")
    return "".join(lines)


def package_dirs(name: str) -> list[Path]:
    spec = find_spec(name)
    return [Path(path) for path in spec.submodule_search_locations or []] if spec else []


def include_dirs() -> list[str]:
    """pybind11 and dlpack.h. An offline build finds both among torch's headers."""
    packages = ("pybind11", "tvm_ffi", "torch")
    return [str(root / "include") for name in packages for root in package_dirs(name)]


def find_ninja() -> str | None:
    return shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))


def find_nvcc() -> str | None:
    if choice := os.environ.get("ADACN_NVCC"):
        return None if choice == "none" else choice
    from_pip = (shutil.which(f"{root}/cu13/bin/nvcc") for root in package_dirs("nvidia"))
    return next(filter(None, from_pip), None) or shutil.which("nvcc")


def architecture_flags(nvcc: str) -> list[str]:
    """Machine code for the first GPU of each generation, which its later ones run too, and PTX."""
    archs = sorted(map(int, re.findall(r"\d+", os.environ.get("ADACN_ARCHS", ""))))
    if not archs:
        listed = run(nvcc, "--list-gpu-code")
        known = map(int, re.findall(r"sm_(\d+)", listed))
        archs = sorted({arch for arch in known if arch == 75 or (arch > 75 and arch % 10 == 0)})
    if not archs:
        raise CompileError(f"{nvcc} knows no GPU from sm_75 on")
    flags = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]
    return [*flags, f"-gencode=arch=compute_{archs[-1]},code=compute_{archs[-1]}"]


def runtime_dirs(nvcc: str) -> list[str]:
    """Where this nvcc's libcudart_static.a is. pip's copy has it in lib/."""
    plan = run(nvcc, "--dryrun", "x.cu")
    tops = re.findall(r"^#\$ TOP=(.*)$", plan, re.MULTILINE)
    return [*re.findall(r'"-L([^"]+)"', plan), *(f"{top}/lib" for top in tops)]


def compile_objects(objects: dict[str, tuple[str, list[str]]], jobs: int | None) -> list[str]:
    """Takes each object's name, source and compiler. Ninja skips those that are up to date."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    edges = (
        f"build {FOLDER / name}.o: compile {source}\n"
        f"  compiler = {shlex.join(compiler).replace('$', '$$')}\n"
        for name, (source, compiler) in objects.items()
    )
    (plan := FOLDER / "build.ninja").write_text(RULES + "".join(edges))
    run(str(find_ninja()), "-f", str(plan), *([f"-j{jobs}"] if jobs else []), show=True)
    return [f"{FOLDER / name}.o" for name in objects]


class Build(build_ext):
    note = ""

    def run(self) -> None:
        self.strict = bool(self.inplace)  # which setuptools turns off while it builds
        module = Path(self.get_ext_fullpath(self.extensions[0].name))
        note = module.with_name(NOTE)
        for stale in (module, note):
            stale.unlink(missing_ok=True)
        super().run()
        if self.note:
            print(f"adacn-cuda: {self.note}", file=sys.stderr)
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(self.note, encoding="utf-8")

    def build_extensions(self) -> None:
        (ext,) = self.extensions
        Path(self.get_ext_fullpath(ext.name)).unlink(missing_ok=True)
        if missing := self.missing_tool():
            if self.strict and not self.editable_mode:
                raise CompileError(missing)
            self.note = f"the extension was not built: {missing}, then reinstall"
            return
        if not (nvcc := find_nvcc()):
            self.note = "the CUDA kernels were not built: set ADACN_NVCC to an nvcc, then reinstall"
        elif failure := self.attempt(ext, nvcc):
            self.note = (
                f"the CUDA kernels did not build ({failure}): set ADACN_NVCC to an nvcc that "
                "suits this C++ compiler, then reinstall"
            )
        else:
            return
        if failure := self.attempt(ext, None):
            self.note = (
                f"the extension did not build ({failure}): it needs Python's headers, and GCC or "
                "Clang with C++17 and OpenMP. `pip install -v` shows the whole error"
            )

    def missing_tool(self) -> str | None:
        if self.compiler.compiler_type != "unix":
            return f"{self.compiler.compiler_type} cannot compile it. Use GCC or Clang, as in WSL"
        if not shutil.which(compiler := self.compiler.compiler_so_cxx[0]):
            return f"there is no {compiler}. Install GCC or Clang, or set CXX"
        return None if find_ninja() else "there is no ninja. Run `pip install ninja`"

    def attempt(self, ext: Extension, nvcc: str | None) -> str | None:
        """Builds the module, or says why not."""
        try:
            self.build_extension(self.compiled(ext, nvcc))
        except (CompileError, LinkError, OSError) as error:
            if self.strict:
                hint = ". ADACN_NVCC=none builds without the CUDA kernels" if nvcc else ""
                raise CompileError(f"{error}{hint}") from None
            return str(error)
        return None

    def compiled(self, ext: Extension, nvcc: str | None) -> Extension:
        """A copy of the extension that only has to be linked."""
        ext = copy.copy(ext)
        cxx = [*self.compiler.compiler_so_cxx, *CXX_FLAGS]
        module = [*cxx, *(f"-I{path}" for path in [*include_dirs(), *self.include_dirs])]
        objects = {
            "module": ("csrc/module.cpp", [*module, *(["-DWITH_CUDA"] if nvcc else [])]),
            "launch": ("csrc/cpu/launch.cpp", [*cxx, *CPU_FLAGS]),
        }
        # The baseline is linked first, so its copy of any inline library function is kept.
        for isa, flags in INSTRUCTION_SETS.items():
            compiler = [*cxx, *CPU_FLAGS, *flags.split(), f"-Dfused={isa}"]
            objects[isa] = ("csrc/cpu/kernels.cpp", compiler)
        if nvcc:
            compiler = [nvcc, *CUDA_FLAGS, *architecture_flags(nvcc)]
            objects["cuda"] = ("csrc/cuda/launch.cu", compiler)
            ext.library_dirs = runtime_dirs(nvcc)
            ext.libraries = ["cudart_static", "dl", "rt"]  # so it imports without a driver
        ext.extra_objects = compile_objects(objects, self.parallel)
        return ext


setup(
    cmdclass={"build_ext": Build},
    ext_modules=[
        Extension("adacn_cuda._C", [], extra_link_args=CPU_FLAGS[:1], language="c++", optional=True)
    ],
)
