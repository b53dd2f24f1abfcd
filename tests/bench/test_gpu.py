"""The runner of the GPU stages, on small programs that crash, hang and refuse."""

import contextlib
import sys
import time
from pathlib import Path

import psutil
import pytest

from bench.gpu import __main__ as command
from bench.gpu import stages
from bench.gpu.ledger import FAILED, PASSED, SKIPPED, UNFINISHED, Ledger
from bench.gpu.runner import Runner, Task
from bench.train.papers.tasks import PRESETS
from bench.train.suite.tasks import TASKS

pytestmark = pytest.mark.integration
ROOT = Path(__file__).parents[2]
HANG = "sleep 600 & echo $! > child; echo waiting; wait"
# A stand-in for torch, whose GPU stays broken for as long as the process lives.
STICKY = """
import os, sys, types
def rand(*args, **options):
    if torch.broken:
        raise RuntimeError("an illegal memory access was encountered")
    return types.SimpleNamespace(item=float)
cuda = types.SimpleNamespace(is_initialized=lambda: True)
torch = sys.modules["torch"] = types.SimpleNamespace(broken=False, rand=rand, cuda=cuda)

def test_before():
    open("ran", "a").write("x")
def test_spoils():
    torch.broken = not os.path.exists("mended")
    torch.rand(1)
def test_between():
    torch.rand(1)
def test_crashes():
    os.path.exists("mended") or os._exit(139)
def test_after():
    torch.rand(1)
"""


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Ledger.of(tmp_path / "results", "some code")


@pytest.fixture
def machine(ledger):
    return stages.Machine(ledger.path.parent, 2, "90")


def shell(name, script, **options):
    return Task(name, ["sh", "-c", script], **options)


def run(ledger, waves, seconds=60, **options):
    return Runner(ledger, 2, **options).stage(waves, time.monotonic() + seconds)


def test_it_goes_on_after_a_crash_and_then_runs_only_what_failed(ledger):
    crash = shell("crash", "test -e mended || kill -SEGV $$")
    waves = [[crash, Task("missing", ["./missing"])], [shell("next", "printf x >> ran")]]
    assert run(ledger, waves) == {"crash": FAILED, "missing": FAILED, "next": PASSED}
    Path("mended").touch()
    assert run(ledger, waves) == {"crash": PASSED, "missing": FAILED, "next": PASSED}
    assert Path("ran").read_text() == "x"


def test_a_deadline_stops_a_task_with_its_children_and_starts_no_other(ledger, capsys):
    waves = [[shell("hang", HANG)], [shell("next", "touch ran")]]
    assert run(ledger, waves, seconds=1) == {"hang": UNFINISHED, "next": UNFINISHED}
    assert "hang | waiting" in capsys.readouterr().out and not Path("ran").exists()
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(Path("child").read_text()))
        for _ in range(500):  # until the signal has arrived
            if child.status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.01)
        assert child.status() == psutil.STATUS_ZOMBIE


def test_a_task_that_hangs_leaves_time_for_the_next(ledger):
    waves = [[shell("hang", HANG, seconds=0.2)], [shell("next", "true")]]
    assert run(ledger, waves) == {"hang": UNFINISHED, "next": PASSED}


def test_output_and_results_are_saved_while_a_wave_still_runs(ledger, tmp_path):
    watch = 'until grep -qs hello copy/log.txt && grep -qs \'"task": "quick"\' copy/*.jsonl'
    wave = [shell("quick", "true"), shell("watch", f"echo hello; {watch}; do sleep 0.05; done")]
    assert run(ledger, [wave], mirror=tmp_path / "copy") == {"quick": PASSED, "watch": PASSED}


def test_the_mirror_gets_training_records_and_no_checkpoints(ledger, tmp_path):
    script = (
        "mkdir -p results/train/a; cd results/train; echo 1 > a/x.jsonl; echo 2 | tee b.jsonl c.pt"
    )
    run(ledger, [[shell("train", script)]], mirror=tmp_path / "copy")
    names = {path.name for path in Path("copy").iterdir()}
    assert names == {"ledger.jsonl", "log.txt", "train.jsonl"}
    assert Path("copy/train.jsonl").read_text() == "1\n2\n"


def test_results_of_other_code_are_moved_aside(ledger, tmp_path):
    run(ledger, [[shell("task", "true")]])
    assert Ledger.of(ledger.path.parent, "some code").passed("task") == {"task"}
    assert Ledger.of(ledger.path.parent, "other code").passed("task") == set()
    (aside,) = tmp_path.glob("results-earlier-*")
    assert Ledger(aside).passed("task") == {"task"}


def test_a_sticky_error_or_a_crash_fails_only_its_own_test(ledger, machine, capsys):
    Path("test_sticky.py").write_text(STICKY)
    pytest_ = [sys.executable, "-m", "pytest", "-p", "bench.gpu.plugin", "-p", "xdist.plugin"]
    variables = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    task = Task("tests", [*pytest_, "--no-summary", *machine.workers(1)], variables)
    assert run(ledger, [[task]]) == {"tests": FAILED}
    passed = {name.partition("::test_")[2] for name in ledger.passed("test")}
    assert passed == {"before", "between", "after"}
    assert "illegal memory access" in capsys.readouterr().out
    Path("mended").touch()
    assert run(ledger, [[task]]) == {"tests": PASSED}
    assert len(ledger.passed("test")) == 5 and Path("ran").read_text() == "x"


@pytest.mark.parametrize(
    ("script", "probe", "checks"),
    [
        (None, SKIPPED, set()),
        ("echo '========= Error: Device not supported.'; exit 1", SKIPPED, set()),
        ("echo '========= Invalid __global__ write'; exit 1", FAILED, set()),
        ("case $* in *racecheck*) exit 1;; esac", PASSED, {PASSED, FAILED}),
    ],
    ids=["missing", "refuses", "fails", "finds a race"],
)
def test_the_sanitizer(ledger, machine, tmp_path, monkeypatch, script, probe, checks):
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "compute-sanitizer").chmod(0o755)
    results = run(ledger, stages.sanitize(machine))
    assert results.pop("sanitizer") == probe and set(results.values()) == checks


def test_a_failed_build_stops_everything(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "find_gpus", lambda: [["a GPU", "9.0"]])
    monkeypatch.setattr(command, "build", lambda _: [shell("build", "exit 1", gate=True)])
    monkeypatch.delenv("OUT", raising=False)
    assert command.main(["--out", str(tmp_path)]) == 1
    output = capsys.readouterr().out
    assert "FAILED: build" in output and output.count("started") == 1


def test_the_training_tasks_that_stages_name_exist():
    assert {*stages.SYNTHETIC, *stages.ON_DATA} <= TASKS.keys()
    assert set(stages.PAPERS) <= PRESETS["full"].keys()


def test_the_tests_that_stages_name_exist():
    text = "".join(map(Path.read_text, (ROOT / stages.KERNEL_TESTS).glob("test_*.py")))
    names = [line.partition("(")[0] for line in text.splitlines() if line.startswith("def test_")]
    for part in {*stages.PARITY, *stages.SANITIZED}:
        assert any(part in name for name in names), part
