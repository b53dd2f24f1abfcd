"""Tensors large enough for the kernels to take their rows in several batches, tiles and turns."""

import math
import warnings

import pytest
import torch

from adacn_cuda.backends.reference import streams
from tests.support.helpers import REFERENCE, assert_near, assert_same, noise, snapshot

# Around each size of vector and bundle, and with more rows than a CPU's block takes.
SHORT = [(301, width) for width in (*range(1, 21), 24, 31, 32, 33, 48, 60, 63, 64, 65, 130)]
MANY = [(33001, 1), (8300, 3), (2200, 16), (1100, 27), (67, 700), (19, 5000), (65, 16400)]
SPLIT = [(3, 16400), (700_000,), (5, 7), (9, 70_000), (17_000,), (64, 32769), (2, 270_000)]


def run(target, shapes, dtype, poison=(), arrange=lambda p: p, **options):
    params = target.params(shapes, dtype)
    for p in params:
        p.data = arrange(p.data)
    optimizer = target.adacn(params, **options)
    for k in range(3):
        for p in params:
            p.grad = noise(p, k).to(p)
            for share in poison if k == 1 else ():
                p.grad.view(-1)[int(share * (p.numel() - 1))] = math.nan
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            optimizer.step()
    return snapshot(optimizer)


@pytest.fixture
def compiled(kernels):
    if kernels.interpreted:
        pytest.skip("too slow in the interpreter")
    return kernels


@pytest.mark.parametrize("poison", [(), (0.6, 0.601, 1)], ids=["finite", "skips"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-10)], ids=str
)
@pytest.mark.parametrize("shapes", [SHORT, MANY, SPLIT], ids=["short", "many", "split"])
def test_each_tensor_follows_the_reference(compiled, shapes, dtype, tolerance, poison):
    results = [run(target, shapes, dtype, poison) for target in (compiled, REFERENCE)]
    for ours, theirs in zip(*results, strict=True):
        assert_near([ours], [theirs], tolerance)
        assert bool(ours["skipped"]) == bool(poison)


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_every_batch_of_a_channels_last_tensor_rounds_by_logical_index(compiled, state_dtype):
    shapes = [(1300, 3, 3, 3), (500, 16, 3, 3), (3, 2000, 3, 3)]
    channels_last = lambda t: t.contiguous(memory_format=torch.channels_last)  # noqa: E731
    results = [
        run(target, shapes, torch.bfloat16, arrange=channels_last, state_dtype=state_dtype)
        for target in (compiled, REFERENCE)
    ]
    for ours, theirs in zip(*results, strict=True):
        for key in ("x", "exp_avg", "exp_avg_sq", "curvature"):
            assert (ours[key].float() != theirs[key].float()).float().mean() < 0.01, key


def test_threads_change_no_bit(fast):
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            results.append(run(fast, MANY + SPLIT, torch.float32))
    finally:
        torch.set_num_threads(threads)
    assert_same(results[1:], results[:1] * 2)


@pytest.mark.parametrize("shape", [(768, 768), (256, 4096), (987, 610), (8192, 16)], ids=str)
def test_the_states_rounding_noise_is_as_flat_as_random_numbers(shape):
    """Noise that lined up along rows or columns would move a matrix in a few directions."""
    rows, width = shape
    stirred = streams.stir(streams.random_bits(0, width), streams.indices(torch.empty(shape)))
    fields = torch.stack([(stirred << shift & streams.MASK) / 2**32 - 0.5 for shift in (0, 8, 16)])
    largest = torch.linalg.matrix_norm(fields, 2) * 12**0.5
    assert (largest < 2 * (rows**0.5 + width**0.5)).all()
    assert (fields.flatten(1).corrcoef() - torch.eye(3)).abs().max() < 0.02
