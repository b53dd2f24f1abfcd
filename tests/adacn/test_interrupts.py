"""A signal's handler finds a step whole or absent."""

import signal

import pytest
import torch

from adacn_cuda.flat.bucket import Bucket
from tests.support.helpers import assert_same, bowl, descend, snapshot


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("layout", ["one bucket", "two buckets", "staged"])
def test_a_signal_after_any_launch(target, layout, number, monkeypatch):
    def make():
        params = target.params([(4, 3), (5,)])
        if layout == "two buckets":
            params[1].data = params[1].data.double()
        if layout == "staged":
            params[0].data = params[0].data.t().contiguous().t()
        return params, target.adacn(params, max_grad_norm=1.0)

    def run(bucket, *passes, ordinary=Bucket.run):
        ordinary(bucket, *passes)
        signal.raise_signal(number)

    (params, interrupted), (_, whole) = make(), make()
    descend(whole, [0])
    bowl(params, 0).backward()
    before = signal.signal(number, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Bucket, "run", run)
            interrupted.step()
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    assert_same(snapshot(interrupted), snapshot(whole))
    assert not torch.equal(params[0], make()[0][0])
