"""The models of the two papers. `width` scales each one down; the defaults are full size."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def lenet(classes: int = 10, width: int = 6) -> nn.Module:
    """LeNet-5 with ReLU and max pooling, for 1x28x28 images."""
    second = width * 8 // 3
    return nn.Sequential(
        nn.Conv2d(1, width, 5, padding=2),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(width, second, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(second * 25, width * 20),
        nn.ReLU(),
        nn.Linear(width * 20, width * 14),
        nn.ReLU(),
        nn.Linear(width * 14, classes),
    )


def vgg11(classes: int = 10, width: int = 64) -> nn.Module:
    """VGG11 with BatchNorm and one linear layer, for 3x32x32 images or smaller."""
    layers: list[nn.Module] = []
    channels = 3
    for stage in ([1], [2], [4, 4], [8, 8], [8, 8]):
        for factor in stage:
            layers += [*_conv_norm(channels, factor * width, 3), nn.ReLU()]
            channels = factor * width
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels, classes))


def resnet20(classes: int = 10, width: int = 16) -> nn.Module:
    """ResNet-20 with projection shortcuts, for 3x32x32 images."""
    return _resnet((3, 3, 3), classes, width)


def resnet34(classes: int = 10, width: int = 64) -> nn.Module:
    """ResNet34 with a 3x3 stem, for 3x32x32 images."""
    return _resnet((3, 4, 6, 3), classes, width)


def densenet121(classes: int = 10, width: int = 32) -> nn.Module:
    """DenseNet121 with a 3x3 stem, for 3x32x32 images. `width` is the growth rate."""
    channels = 2 * width
    layers: list[nn.Module] = [nn.Conv2d(3, channels, 3, padding=1, bias=False)]
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage:
            layers += [*_norm_relu_conv(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
        for _ in range(depth):
            layers.append(_DenseLayer(channels, width))
            channels += width
    return nn.Sequential(*layers, nn.BatchNorm2d(channels), nn.ReLU(), *_head(channels, classes))


def lstm(
    vocabulary: int = 10_000, width: int = 650, layers: int = 2, dropout: float = 0.5
) -> nn.Module:
    """An LSTM language model with tied embeddings: (batch, time) tokens to next-token logits.

    Each call starts from a zero hidden state, so it can be evaluated twice on one batch.
    """
    return _LSTM(vocabulary, width, layers, dropout)


def transformer(
    vocabulary: int = 10_000,
    width: int = 256,
    layers: int = 4,
    dropout: float = 0.1,
    context: int = 256,
) -> nn.Module:
    """A causal pre-norm transformer with tied embeddings: (batch, time) tokens to logits."""
    return _Transformer(vocabulary, width, layers, dropout, context)


def _conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def _norm_relu_conv(inputs: int, outputs: int, size: int) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return [nn.BatchNorm2d(inputs), nn.ReLU(), conv]


def _head(channels: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


def _resnet(depths: tuple[int, ...], classes: int, width: int) -> nn.Module:
    layers = [*_conv_norm(3, width, 3), nn.ReLU()]
    channels = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            layers.append(_ResidualBlock(channels, stride))
            channels *= stride
    return nn.Sequential(*layers, *_head(channels, classes))


class _ResidualBlock(nn.Module):
    """A basic block. A stride of 2 also doubles the channels."""

    def __init__(self, inputs: int, stride: int) -> None:
        super().__init__()
        outputs = inputs * stride
        self.body = nn.Sequential(
            *_conv_norm(inputs, outputs, 3, stride), nn.ReLU(), *_conv_norm(outputs, outputs, 3)
        )
        projection = _conv_norm(inputs, outputs, 1, stride) if stride > 1 else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


class _DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_norm_relu_conv(inputs, 4 * growth, 1), *_norm_relu_conv(4 * growth, growth, 3)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.body(x)], dim=1)


class _LSTM(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        between = dropout if layers > 1 else 0.0
        self.lstm = nn.LSTM(width, width, layers, batch_first=True, dropout=between)
        self.dropout = nn.Dropout(dropout)
        self.bias = nn.Parameter(torch.zeros(vocabulary))
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden, _ = self.lstm(self.dropout(self.embedding(tokens)))
        return F.linear(self.dropout(hidden), self.embedding.weight, self.bias)


class _Transformer(nn.Module):
    def __init__(
        self, vocabulary: int, width: int, layers: int, dropout: float, context: int
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        heads = max(width // 32, 1)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, dropout, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.bias = nn.Parameter(torch.zeros(vocabulary))
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        x = self.embedding(tokens) + self.positions[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, x.device, x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return F.linear(self.norm(x), self.embedding.weight, self.bias)
