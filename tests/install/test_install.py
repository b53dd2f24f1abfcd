"""Installing as a user would, with build isolation and no CUDA toolkit. These download packages."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
TRAIN = """
import adacn_cuda, torch
from adacn_cuda import _C
from adacn_cuda.triton_kernels import launch
for cls in adacn_cuda.AdaCN, adacn_cuda.AdaCubic:
    x = torch.ones(4, requires_grad=True)
    optimizer = cls([x])
    for _ in range(300):
        optimizer.zero_grad()
        x.square().sum().backward()
        optimizer.step(lambda: x.square().sum())
    assert x.norm() < 0.1 and optimizer.backend == "cpu"
print(_C.__file__, hasattr(_C, "launch_cuda"))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    run("git", "clone", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


@pytest.fixture
def python(tmp_path):
    """A new environment that borrows torch from this one."""
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return tmp_path / "venv" / "bin" / "python"


def without_a_toolkit(**variables):
    path = [d for d in os.environ["PATH"].split(os.pathsep) if not shutil.which("nvcc", path=d)]
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("ADACN_", "CUDA_"))}
    return inherited | {"PATH": os.pathsep.join(path)} | variables


def test_a_wheel_has_every_architecture_and_trains(clone, python, tmp_path):
    run(python, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, clone, env=without_a_toolkit())
    run(python, "-m", "pip", "install", "--no-deps", "-I", *tmp_path.glob("*.whl"))
    for folder in (tmp_path, clone):
        extension, has_cuda = run(python, "-c", TRAIN, cwd=folder).split()
        assert extension.startswith(str(tmp_path / "venv")) and has_cuda == "True"

    import triton

    listing = run(triton.knobs.nvidia.cuobjdump.path, "--list-elf", "--list-ptx", extension)
    assert {"75", "80", "90", "100", "120"} <= set(re.findall(r"sm_(\d+)\.cubin", listing))
    assert "sm_120.ptx" in listing


def test_a_git_url_installs_where_there_is_no_cuda_compiler(clone, python, tmp_path):
    environment = without_a_toolkit(ADACN_NVCC="none")
    run(python, "-m", "pip", "install", "--no-deps", "-I", f"git+{clone.as_uri()}", env=environment)
    extension, has_cuda = run(python, "-c", TRAIN, cwd=tmp_path).split()
    assert extension.startswith(str(tmp_path / "venv")) and has_cuda == "False"
