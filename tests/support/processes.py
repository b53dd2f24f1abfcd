"""Starting an example, or several ranks, on this machine."""

import os
import re
import subprocess
import sys
from pathlib import Path


def example(name, *args):
    """What it prints. A warning from this package fails it."""
    script = Path(__file__).parents[2] / "examples" / f"{name}.py"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, script, *args], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert not re.search(r"Warning: .*(AdaCN|AdaCubic)", done.stderr), done.stderr[-4000:]
    return done.stdout


def torchrun(world, script, *args, gpu=False):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    if not gpu:
        env |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.run(
        [*command, script, *args], env=env, capture_output=True, text=True, timeout=900
    )
