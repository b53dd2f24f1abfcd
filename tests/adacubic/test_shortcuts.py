"""The faster second derivatives equal torch's own."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from adacn_cuda.adacubic import shortcuts
from adacn_cuda.adacubic.derivatives import Derivatives
from tests.support.helpers import noise, relative_error


def frozen(module, name):
    getattr(module, name).requires_grad_(False)
    return module


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


LAYERS = {
    "conv": lambda: nn.Conv2d(4, 6, 3, padding=1),
    "strided": lambda: nn.Conv2d(4, 6, (3, 2), 2, dilation=(1, 2), groups=2, bias=False),
    "same": lambda: nn.Conv2d(4, 4, 3, padding="same", groups=4, padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1),
    "1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 5), nn.BatchNorm1d(3)),
    "3d": lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 3, 2)),
    "frozen weight": lambda: frozen(nn.Conv2d(4, 6, 3), "weight"),
    "norm": lambda: nn.BatchNorm2d(4),
    "norm of vectors": lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(4 * 49)),
    "norm in eval": lambda: nn.BatchNorm2d(4).eval(),
    "norm without weights": lambda: nn.BatchNorm2d(4, affine=False),
    "frozen norm": lambda: frozen(nn.BatchNorm2d(4), "bias"),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "checkpointed": lambda: Checkpointed(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)),
}


def products(model, x, autocast=False):
    """The Hessian product with the shortcuts, and without."""
    params = [p for p in model.parameters() if p.requires_grad]
    probes = [noise(p, i).to(p) for i, p in enumerate(params)]

    def loss():
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            return (model(x).to(x.dtype) - 0.5).sin().square().mean()

    ours = Derivatives(loss(), params, True).product(probes, last=True)
    grads = torch.autograd.grad(loss(), params, create_graph=True)
    return list(ours.values()), torch.autograd.grad(grads, params, probes)


def network(layer, device, dtype):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), layer).to(device, dtype)
    for p in model.parameters():
        p.data += 0.3 * torch.randn_like(p)
    return model, torch.randn(5, 3, 9, 9, device=device, dtype=dtype)


@pytest.mark.parametrize("name", LAYERS)
def test_exact(fast, name):
    assert relative_error(*products(*network(LAYERS[name](), fast.device, torch.float64))) < 1e-12


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_float32_and_autocast(fast, layout):
    layer = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8))
    model, x = network(layer, fast.device, torch.float32)
    model.to(memory_format=layout)
    ours, exact = products(model, x)
    assert relative_error(ours, exact) < 1e-4
    ours, theirs = products(model, x, autocast=True)
    assert relative_error(ours, exact) < 2 * relative_error(theirs, exact)


def test_the_shortcuts_are_taken(fast, monkeypatch):
    calls, apply = [], shortcuts._Regrafted.apply
    monkeypatch.setattr(shortcuts._Regrafted, "apply", lambda *a: calls.append(1) or apply(*a))
    products(*network(nn.BatchNorm2d(4), fast.device, torch.float32))
    assert len(calls) == 2
