"""How many launches a step takes."""

import torch

from tests.support.helpers import build


def launches(optimizer, step):
    """The passes of each call that `step` makes."""
    (bucket,), calls = optimizer._buckets, []
    launch = bucket.launch
    bucket.launch = lambda passes: calls.append([name for name, _ in passes]) or launch(passes)
    step()
    bucket.launch = launch
    return calls


def test_launches_depend_on_neither_the_data_nor_the_number_of_tensors(fast, kind):
    seen = []
    for count in (1, 300):
        params = fast.params([(3, 4)] * count)
        alike = {"trial_every": 1, "hessian_every": 1} if kind == "adacubic-relative" else {}
        optimizer = build(kind, fast, params, **alike)
        for scale in (1, 0, -1):

            def step(params=params, optimizer=optimizer, scale=scale):
                closure = lambda: scale * torch.stack(params).cosh().sum()  # noqa: E731
                closure().backward()
                optimizer.step(closure)

            seen.append(launches(optimizer, step))
    assert seen == seen[:1] * 6
    assert kind != "row" or seen[0] == [
        [f"adacn_{p}" for p in ("prepare", "update", "reduce", "commit")]
    ]
    assert "adacubic" in kind or len(seen[0]) == 1
