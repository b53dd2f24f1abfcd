"""How many launches a step takes."""

import torch

from tests.support.helpers import build


def launches(optimizer, step):
    (bucket,), names = optimizer._buckets, []
    launch = bucket._launch
    bucket._launch = lambda bucket, name, blocks: names.append(name) or launch(bucket, name, blocks)
    step()
    bucket._launch = launch
    return names


def test_launches_depend_on_neither_the_data_nor_the_number_of_tensors(fast, kind):
    seen = []
    for count in (1, 300):
        params = fast.params([(3, 4)] * count)
        optimizer = build(kind, fast, params)
        for scale in (1, 0, -1):

            def step(params=params, optimizer=optimizer, scale=scale):
                closure = lambda: scale * torch.stack(params).cosh().sum()  # noqa: E731
                closure().backward()
                optimizer.step(closure)

            seen.append(launches(optimizer, step))
    assert seen == seen[:1] * 6
    assert kind != "row" or seen[0] == [
        f"adacn_{p}" for p in ("prepare", "update", "reduce", "commit")
    ]
