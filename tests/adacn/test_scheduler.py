"""The schedule for rho."""

import pytest
import torch

from adacn_cuda import RhoScheduler

SHAPES = [(6, 5), (7,), (2, 16500)]


@pytest.mark.parametrize("rho", [lambda: 5.0, lambda: torch.tensor(5.0, dtype=torch.float64)])
def test_rho_scheduler(fast, rho):
    def make():
        groups = [{"params": p} for p in fast.params(SHAPES[:2])]
        return RhoScheduler(fast.adacn(groups, rho=rho()), total_epochs=3)

    first, second, seen = make(), make(), []
    for _ in range(4):
        seen += first.get_last_rho()
        second.optimizer.load_state_dict(first.optimizer.state_dict())
        second.load_state_dict(first.state_dict())
        assert second.get_last_rho() == first.get_last_rho()
        first.step()
    assert seen == pytest.approx([value for value in (4.05, 4.5, 5, 5) for _ in range(2)])
    assert RhoScheduler(fast.adacn(fast.params([()]))).get_last_rho() == [5 * 0.9**199]
