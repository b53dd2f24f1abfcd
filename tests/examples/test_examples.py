"""The examples, and the code in the README and the docs, run and train."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.processes import torchrun

pytestmark = pytest.mark.integration
ROOT = Path(__file__).parents[2]


def python(script, *args):
    env = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    return subprocess.run([sys.executable, script, *args], env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "runs"),
    [("ddp", 2), ("fsdp", 2), ("lightning", 2), ("transformers", 2), ("accelerate", 2)],
)
def test_example(name, runs, tmp_path):
    script = ROOT / "examples" / f"with_{name}.py"
    done = torchrun(2, script, tmp_path) if name in ("ddp", "fsdp") else python(script, tmp_path)
    assert done.returncode == 0, done.stderr[-4000:]
    losses = [float(loss) for loss in re.findall(r"final loss (\S+)", done.stdout)]
    assert len(losses) == runs and max(losses) < 0.3  # chance is 0.69


def test_demo():
    done = python(ROOT / "examples" / "demo.py")
    assert done.returncode == 0, done.stderr[-4000:]
    accuracies = [float(value) for value in re.findall(r"([\d.]+)%", done.stdout)]
    assert len(accuracies) == 3 and min(accuracies) > 95


@pytest.mark.parametrize("index", range(2))
def test_readme(index):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert len(blocks) == 2
    model, criterion = torch.nn.Linear(4, 1), torch.nn.MSELoss()
    loader = [(x, x.sum(1, keepdim=True)) for x in torch.randn(600, 16, 4)]
    exec(blocks[index], {"model": model, "criterion": criterion, "loader": loader})
    assert criterion(model(loader[0][0]), loader[0][1]) < 0.01
