"""setup.py with tools that are missing or broken. Stand-ins for the sources keep it quick."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {
    "module.cpp": "",
    "cpu/launch.cpp": "",
    "cpu/kernels.cpp": '#include "math.h"',
    "cpu/math.h": "",
    "cuda/launch.cu": "",
}
NVCC_THAT_FAILS_LATE = """
case $1 in --list-gpu-code) echo sm_90; exit;; --dryrun) exit;; esac
echo "host_config.h: error: unsupported GNU version"; exit 1
"""


@pytest.fixture
def project(tmp_path):
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("adacn_cuda", "triton_kernels"):
        built = shutil.ignore_patterns("_C.*", "_build_note.txt", "__pycache__")
        shutil.copytree(ROOT / name, tmp_path / name, ignore=built)
    for name, text in SOURCES.items():
        (tmp_path / "csrc" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "csrc" / name).write_text(text)
    return tmp_path


def tool(path, script):
    path.write_text(f"#!/bin/sh\n{script}")
    path.chmod(0o755)
    return str(path)


def python(folder, *arguments, **variables):
    environment = os.environ | {"ADACN_NVCC": "none", "ADACN_ARCHS": ""} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def in_place(project, **variables):
    return python(project, "setup.py", "build_ext", "--inplace", **variables)


def install(project, **variables):
    """Unpacks a wheel. Returns whether it has an extension, and its note."""
    done = python(project, "setup.py", "bdist_wheel", **variables)
    assert done.returncode == 0, done.stderr
    (wheel,) = project.glob("dist/*.whl")
    shutil.rmtree(project / "site", ignore_errors=True)
    zipfile.ZipFile(wheel).extractall(project / "site")
    note = (project / "site/adacn_cuda/_build_note.txt").read_text()
    assert note in done.stderr
    return any(project.glob("site/adacn_cuda/_C.*")), note


def test_a_rebuild_compiles_only_what_changed(project):
    def compiled():
        done = in_place(project)
        assert done.returncode == 0, done.stderr
        return set(re.findall(r"Compiling \S+/(\w+)\.o", done.stderr))

    everything = compiled()
    assert compiled() == set()
    (project / "csrc/cpu/math.h").write_text("// changed")
    assert compiled() == everything - {"module", "launch"} >= {"baseline"}


def test_an_error_stops_a_build_in_place_and_no_old_extension_survives(project):
    assert in_place(project).returncode == 0 and install(project)[0]
    assert any(project.glob("adacn_cuda/_C.*"))
    (project / "csrc/cpu/math.h").write_text("#error a typo")
    built, note = install(project)
    assert not built and "a typo" in note
    done = in_place(project)
    assert done.returncode != 0 and "a typo" in done.stderr
    assert not any(project.rglob("_C.*.so"))


@pytest.mark.parametrize(
    ("script", "said"),
    [(NVCC_THAT_FAILS_LATE, "unsupported GNU version"), ("exit 3", "status 3"), (None, "No such")],
    ids=["fails to compile", "does not start", "is missing"],
)
def test_a_bad_nvcc_leaves_the_cpu_kernels(project, script, said):
    nvcc = tool(project / "nvcc", script) if script else str(project / "nvcc")
    built, note = install(project, ADACN_NVCC=nvcc)
    assert built and said in note and "ADACN_NVCC" in note
    done = in_place(project, ADACN_NVCC=nvcc)
    assert done.returncode != 0 and said in done.stderr


def test_pips_nvcc_comes_first(project):
    (folder := project / "tools/nvidia/cu13/bin").mkdir(parents=True)
    tool(folder / "nvcc", NVCC_THAT_FAILS_LATE)
    built, note = install(project, ADACN_NVCC="", PYTHONPATH=str(project / "tools"))
    assert built and "unsupported GNU version" in note


def test_a_failed_link_leaves_the_fallback(project):
    built, note = install(project, LDFLAGS="-lno_such_library")
    assert not built and "did not build" in note


def test_msvc_is_never_run(project):
    (project / "setup.cfg").write_text("[build_ext]\ncompiler = msvc\n")
    built, note = install(project)
    assert not built and "msvc" in note and not (project / "build/native").exists()


def test_without_a_compiler_it_trains_and_says_what_is_missing(project):
    built, note = install(project, CXX="no-such-compiler")
    assert not built and "there is no no-such-compiler" in note
    assert in_place(project, CXX="no-such-compiler").returncode != 0
    program = """if True:
        import sys
        sys.meta_path[:] = [f for f in sys.meta_path if "editable" not in repr(f).lower()]
        import runpy, torch, adacn_cuda
        x = torch.ones(4, requires_grad=True)
        optimizer = adacn_cuda.AdaCN([x])
        x.square().sum().backward()
        optimizer.step()
        assert x.max() < 1 and optimizer.backend == "reference"
        runpy.run_module("adacn_cuda", run_name="__main__")
    """
    done = python(project / "site", "-c", program)
    assert done.returncode == 0, done.stderr
    assert note in done.stdout and re.search(f"RuntimeWarning: .*{re.escape(note)}", done.stderr)
