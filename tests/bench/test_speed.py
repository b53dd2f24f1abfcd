"""The speed benchmark runs, and checks results before it times them."""

import json

import pytest
import torch

from adacn_cuda import AdaCN
from bench.speed import __main__ as command
from bench.speed import steps
from bench.speed.timing import Bench

pytestmark = pytest.mark.integration


def test_every_section_runs(tmp_path, capsys):
    command.main(["--quick", "--device", "cpu", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "cpu.json").read_text())
    assert all(results[section] for section in command.SECTIONS)
    assert "speed-up on compiled" in capsys.readouterr().out and (tmp_path / "cpu.png").exists()


def test_a_wrong_result_stops_it():
    wrong = steps.Contestant(lambda params: AdaCN(params, lr=0.21))
    with pytest.raises(AssertionError, match="away from the reference"):
        steps.check(Bench(torch.device("cpu"), quick=True), steps.COMPILED, wrong, [])
