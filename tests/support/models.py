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
