"""Both optimizers train under other libraries, as examples/ shows."""

import re

import pytest

from tests.support.processes import example
from tests.support.trainers import language_model

pytestmark = pytest.mark.integration


def losses(printed, which="final"):
    found = dict(re.findall(rf"^(AdaCN|AdaCubic): .*{which} loss ([\d.]+)", printed, re.MULTILINE))
    return float(found["AdaCN"]), float(found["AdaCubic"])


@pytest.mark.parametrize(
    ("script", "bound"),
    [("with_timm", 0.3), ("with_skorch", 0.2), ("pinn", 0.05)],  # from 1.4, 0.69 and 47
)
def test_example(script, bound):
    assert max(losses(example(script))) < bound


def test_lora_under_trl(tmp_path):
    printed = example("with_trl", tmp_path, language_model(tmp_path / "model"))
    for first, final in zip(losses(printed, "first"), losses(printed), strict=True):
        assert final < 0.9 * first
