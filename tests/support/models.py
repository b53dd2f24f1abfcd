"""A small model with norm, dropout and pooling, and data that it can learn."""

import torch
from torch import nn


def cnn():
    return nn.Sequential(
        nn.Unflatten(1, (1, 8)), nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2),
        nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 2),
    )  # fmt: skip


def data(device):
    x = torch.randn(64, 8, 8, device=device)
    return x, (x[:, -1].sum(1) > 0).long()


def mlp(device, dtype=torch.float32):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device, dtype)


def regression(device, dtype=torch.float32):
    """The same numbers on every device."""
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(2)).to(device, dtype)
    return x, x[:, :1] * x[:, 1:2] + x[:, 2:3].sin()
