"""A step leaves other threads alone, and Ctrl-C leaves this one as it was."""

import contextlib
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from adacn_cuda import AdaCubic
from tests.support.helpers import CPU, assert_same, switches
from tests.support.models import mlp, regression

# Unlike a signal, a tracer can cut between a `with` block and its exit, and leave a lock held.
TRACED = "adacn_cuda", "torch.overrides", "contextlib", __name__


def test_another_thread_sees_nothing_of_a_step(fast):
    model, (x, y) = mlp(fast.device), regression(fast.device)
    theirs, compilations, seen = nn.BatchNorm1d(8), [], []
    compiled = torch.compile(torch.sin, backend=lambda graph, _: compilations.append(1) or graph)

    def work():
        theirs(compiled(x.cpu()))
        return switches()

    with ThreadPoolExecutor(1) as pool:
        before, filters = pool.submit(switches).result(), list(warnings.filters)
        optimizer = fast.adacubic(model.parameters())
        assert warnings.filters == filters
        optimizer.step(lambda: seen.append(pool.submit(work).result()) or F.mse_loss(model(x), y))
    assert seen == [before] * 2 and theirs.num_batches_tracked == 2 and compilations


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, lambda: torch.rand((), dtype=torch.float64).item()]
)
def test_another_threads_numbers_do_not_repeat(draw):
    model, (x, y), drawn, done = mlp("cpu"), regression("cpu"), [], threading.Event()

    def work():
        while not done.wait(1e-4):
            drawn.append(draw())

    def closure():
        count = len(drawn)
        while len(drawn) < count + 2:
            done.wait(1e-4)
        return F.mse_loss(model(x), y)

    optimizer, thread = CPU.adacubic(model.parameters()), threading.Thread(target=work)
    thread.start()
    try:
        for _ in range(5):
            optimizer.step(closure)
    finally:
        done.set()
        thread.join()
    assert len(set(drawn)) == len(drawn)


def test_an_idle_thread_does_not_stop_the_replay():
    (p,), drawn = CPU.params([(3,)]), []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        CPU.adacubic([p]).step(lambda: drawn.append((random.random(), torch.rand(1))) or p.sum())
    assert drawn[0] == drawn[1]


@pytest.mark.parametrize("calls_backward", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        partial(AdaCubic.paper, xi0=1e-9, xi_max=1e-9),
        partial(AdaCubic, trial_every=1),
        partial(AdaCubic, trial_every=None),
    ],
    ids=["paper", "trial", "no trial"],
)
def test_ctrl_c_at_any_line_leaves_a_whole_step_or_none(calls_backward, make):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))
    model.register_buffer("constant", constant := torch.ones(()))
    (x, _), optimizer = regression("cpu"), make(model.parameters())
    params, before, handler = list(model.parameters()), switches(), signal.getsignal(signal.SIGINT)

    def closure():
        loss = (model(x) - 1).square().mean()
        return loss.backward() if calls_backward else loss

    def step(fatal_line):
        lines = 0

        def trace(frame, event, _):
            nonlocal lines
            if not frame.f_globals.get("__name__", "").startswith(TRACED):
                return None
            lines += event == "line"
            if lines == fatal_line and event == "line":
                signal.raise_signal(signal.SIGINT)
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            optimizer.step(closure)
        finally:
            sys.settrace(earlier)
        return lines

    step(0)
    for line in range(1, step(0), 3):
        weights, count = [p.clone() for p in params], optimizer._steps
        averaged = optimizer._buckets[0].args.updates.clone()
        with contextlib.suppress(KeyboardInterrupt):
            step(line)
        assert switches() == before and signal.getsignal(signal.SIGINT) is handler, line
        assert model[1].track_running_stats and model.constant is constant, line
        assert all(p.grad is None for p in params), line
        assert optimizer._steps == optimizer._region.control.step, line
        if optimizer._steps == count:
            assert_same([params, optimizer._buckets[0].args.updates], [weights, averaged])
