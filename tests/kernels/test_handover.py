"""One backend carries on from another's checkpoint."""

import torch

from tests.support.helpers import (
    CPU,
    REFERENCE,
    assert_near,
    build,
    descend,
    resumed,
    snapshot,
)

SHAPES = [(6, 5), (7,), (), (0, 2)]


def test_a_run_moves_between_backends(kernels, kind):
    straight, moving = (build(kind, CPU, CPU.params(SHAPES, torch.float64)) for _ in range(2))
    for k, target in enumerate([CPU, kernels, REFERENCE, kernels, CPU]):
        moving = resumed(moving, kind, target)
        for each in (straight, moving):
            descend(each, [k])
    assert_near(snapshot(moving), snapshot(straight), 1e-5 if "adacubic" in kind else 1e-10)
