"""The suite's models, data and losses. Each function builds a fresh model from torch's seed."""

import copy
import math
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import models
from .. import data
from ..data import Batch

VOCABULARY, CONTEXT = 1000, 32
RESNET, GPT2 = "resnet18.a1_in1k", "distilbert/distilgpt2"


class Problem(NamedTuple):
    model: nn.Module
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor]
    train: Batch
    held_out: Batch


def cnn(folder: Path, norm: bool) -> Problem:
    layers: list[nn.Module] = []
    for inputs, outputs, pool in ((3, 16, True), (16, 32, True), (32, 32, False), (32, 64, True)):
        layers.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=not norm))
        layers += [nn.MaxPool2d(2)] * pool + [nn.BatchNorm2d(outputs)] * norm + [nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10))
    train, held_out, _ = data.images(folder, "cifar10", 2)
    return Problem(model, _cross_entropy, train, held_out)


def transformer(folder: Path, width: int) -> Problem:
    """Initialized as GPT-2, but for the head's bias, which starts at the words' frequencies.

    Without that, a short run mostly measures when a seed happens to leave the first plateau.
    """
    model: Any = models.transformer(VOCABULARY, width, layers=2, dropout=0.0, context=CONTEXT)
    for name, param in model.named_parameters():
        if "norm" not in name:
            nn.init.normal_(param, std=0.02 if param.ndim > 1 else 0.0)
    splits = data.words(folder, VOCABULARY)[1]
    counts = splits[0].bincount(minlength=VOCABULARY) + 1.0
    model.bias.detach().copy_((counts / counts.mean()).log())
    return Problem(model, _cross_entropy, *_sentences(splits, 384))


def lstm(folder: Path) -> Problem:
    model = nn.Sequential(nn.Embedding(VOCABULARY, 64), _Recurrent(64), nn.Linear(64, VOCABULARY))
    return Problem(model, _cross_entropy, *_sentences(data.words(folder, VOCABULARY)[1], 384))


def autoencoder(folder: Path) -> Problem:
    encoder, decoder = _mlp((196, 128, 64, 16), nn.ReLU), _mlp((16, 64, 128, 196), nn.ReLU)
    x, held_out = (x.flatten(1) for x, _ in data.images(folder, "mnist", 2)[:2])
    return Problem(nn.Sequential(encoder, decoder), _squared_error, (x, x), (held_out, held_out))


def regression(folder: Path) -> Problem:
    """Friedman's second problem. Its targets run from 0 to 1,700, and are left that way."""
    from sklearn.datasets import make_friedman2

    x, y = (torch.tensor(a).float() for a in make_friedman2(50_000, noise=10, random_state=0))
    x, y = (x - x.mean(0)) / x.std(0), y[:, None]
    model = _mlp((4, 64, 64, 1), nn.ReLU)
    return Problem(model, _squared_error, (x[5000:], y[5000:]), (x[:5000], y[:5000]))


def pinn(folder: Path) -> Problem:
    """Poisson's equation on [-1, 1], solved by sin(pi x) + sin(3 pi x) / 3."""

    def points(count: int) -> Batch:
        x = torch.linspace(-1, 1, count)[:, None]
        return x, -(math.pi**2) * ((math.pi * x).sin() + 3 * (3 * math.pi * x).sin())

    return Problem(_mlp((1, 32, 32, 1), nn.Tanh), _poisson, points(64), points(1000))


def resnet(folder: Path) -> Problem:
    model = copy.deepcopy(_pretrained_resnet())
    model.reset_classifier(10)
    train, (x, y), _ = data.images(folder, "cifar10", 1)
    return Problem(model, _cross_entropy, train, (x[:1500], y[:1500]))


def gpt2(folder: Path, lora: bool) -> Problem:
    import peft

    pretrained, splits = _pretrained_gpt2(folder)
    model = copy.deepcopy(pretrained)
    if lora:
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
        model = peft.inject_adapter_in_model(config, model)
    return Problem(model, _mixed_cross_entropy, *_sentences(splits, 64))


def _cross_entropy(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def _mixed_cross_entropy(model: Any, x: Tensor, y: Tensor) -> Tensor:
    """Under bfloat16 autocast, but for the head: GPT-2's logits are too large for 8 bits."""
    with torch.autocast(x.device.type, torch.bfloat16):
        hidden = model.transformer(x, use_cache=False).last_hidden_state
    return _cross_entropy(model.lm_head, hidden.float(), y)


def _squared_error(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(model(x), y)


@torch.enable_grad()
def _poisson(model: nn.Module, x: Tensor, source: Tensor) -> Tensor:
    """The mean squared residual of u'' = source, plus that of u = 0 at both ends."""
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    return F.mse_loss(bend, source) + model(x.new_tensor([[-1], [1]])).square().mean()


def _mlp(widths: tuple[int, ...], activation: type[nn.Module]) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class _Recurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0]


def _sentences(splits: list[Tensor], held_out: int) -> tuple[Batch, Batch]:
    """The training text, and `held_out` windows from all over the validation text."""
    x, y = data.windows(splits[1], CONTEXT)
    rows = torch.linspace(0, len(x) - 1, held_out).long()
    return data.windows(splits[0], CONTEXT), (x[rows], y[rows])


@cache
@torch.random.fork_rng(devices=[])  # loading draws numbers, and only the first run loads
def _pretrained_resnet() -> Any:
    import timm

    return timm.create_model(RESNET, pretrained=True)


@cache
@torch.random.fork_rng(devices=[])  # loading draws numbers, and only the first run loads
def _pretrained_gpt2(folder: Path) -> tuple[Any, list[Tensor]]:
    """The model, with its embeddings and head cut to the tokens in use, and the text in those."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    words, splits = data.words(folder, VOCABULARY)
    spelling = [{"<eos>": " .", "<unk>": " _"}.get(word, f" {word}") for word in words]
    pieces = AutoTokenizer.from_pretrained(GPT2)(spelling)["input_ids"]
    used = torch.tensor(sorted({piece for word in pieces for piece in word}))
    texts = [[piece for word in split.tolist() for piece in pieces[word]] for split in splits[:2]]

    model: Any = AutoModelForCausalLM.from_pretrained(
        GPT2, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, attn_implementation="eager"
    )
    embeddings = model.get_input_embeddings().weight.detach()
    embeddings[: len(used)] = embeddings[used]
    model.resize_token_embeddings(len(used))
    return model, [torch.searchsorted(used, torch.tensor(text)) for text in texts]
