"""Both optimizers train the demo's models through the CUDA kernels' own source."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration


def test_the_demo_trains_on_the_emulator():
    command = [sys.executable, "-m", "tests.support.stand_ins", "examples.demo"]
    command += ["--device=cpu", "--backend=cuda", "--expect=95"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    print(done.stdout)
    assert done.stdout.split()[-2:] == ["emulated", "emulated"]
