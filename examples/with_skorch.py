"""python examples/with_skorch.py"""

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale
from skorch import NeuralNetClassifier
from torch import nn

from adacn_cuda import AdaCN, AdaCubic

x, y = load_breast_cancer(return_X_y=True)
torch.manual_seed(0)

# skorch always passes an lr, 0.01 unless it is told otherwise. Both optimizers want 1.
for optimizer in (AdaCN, AdaCubic):
    net = NeuralNetClassifier(
        nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 2)),
        criterion=nn.CrossEntropyLoss,
        optimizer=optimizer,
        lr=1.0,
        batch_size=32,
        max_epochs=5,
        verbose=0,
    ).fit(scale(x).astype("float32"), y)
    print(f"{optimizer.__name__}: final loss {net.history[-1, 'valid_loss']:.3f}")
