"""Real processes on gloo over loopback. The cases are in ranks.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = [
    "ddp_adacn",
    "ddp_adacubic",
    "ddp_adacubic_with_norm_dropout_and_unused_parameters",
    "adacubic_finds_ddp_that_is_not_called_as_a_module",
    "adacubic_outside_ddp_uses_no_collectives",
    "one_rank_has_nan",
    "fsdp",
    "shards_round_and_skip_as_one_process_does",
    "hybrid_sharding",
    "tensor_parallel",
    "zero_redundancy",
    "refusals",
]


def torchrun(world, script, *args):
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
    }
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.run(
        [*command, script, *args], env=env, capture_output=True, text=True, timeout=900
    )


def run(world, folder, *cases):
    done = torchrun(world, Path(__file__).with_name("ranks.py"), folder, *cases)
    assert done.returncode == 0, done.stdout + done.stderr[-6000:]
    assert done.stdout.count(" passed on rank ") == world * len(cases)


@pytest.mark.parametrize("world", [2, 3])
def test_several_ranks_equal_one_process(world, tmp_path):
    run(world, tmp_path, *CASES)


def test_hybrid_sharding_on_a_two_by_two_mesh(tmp_path):
    run(4, tmp_path, "hybrid_sharding")


def test_a_killed_job_resumes_on_any_world_size(tmp_path):
    killed = torchrun(2, Path(__file__).with_name("ranks.py"), tmp_path, "save_and_get_killed")
    assert "SIGKILL" in killed.stderr, killed.stderr[-6000:]
    for world in (2, 3):
        run(world, tmp_path, "resume")


def test_trainers_on_two_ranks(tmp_path):
    run(2, tmp_path, "trainers")
