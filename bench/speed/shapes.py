"""The parameter shapes of the models whose optimizer step is timed."""

from collections.abc import Callable, Sequence

import torch
import torchvision

from bench import models

Shapes = Sequence[tuple[int, ...]]


def _of(make: Callable[[], torch.nn.Module]) -> Callable[[], Shapes]:
    def shapes() -> Shapes:
        with torch.device("meta"):
            return [tuple(p.shape) for p in make().parameters()]

    return shapes


def _gpt2() -> Shapes:
    d, block = 768, []
    for inputs, outputs in [(d, 3 * d), (d, d), (d, 4 * d), (4 * d, d)]:
        block += [(inputs, outputs), (outputs,)]
    return [(50257, d), (1024, d), *(block + [(d,)] * 4) * 12, (d,), (d,)]


def _transformer_1b() -> Shapes:
    d, hidden = 2048, 5632
    block = [(d, d)] * 4 + [(hidden, d)] * 2 + [(d, hidden), (d,), (d,)]
    return [(32000, d), *block * 18, (d,)]


def _mamba() -> Shapes:
    d, inner, state, rank = 768, 1536, 16, 48
    block = [
        (2 * inner, d),
        (inner, 1, 4),
        (rank + 2 * state, inner),
        (inner, rank),
        (inner, state),
    ]
    return [(50280, d), *[*block, (d, inner), (d,), *[(inner,)] * 3] * 24, (d,)]


SHAPES: dict[str, Callable[[], Shapes]] = {
    "300 tiny tensors": lambda: [(8, 8), (8,)] * 150,
    "ResNet-20": _of(models.resnet20),
    "MobileNetV2": _of(torchvision.models.mobilenet_v2),
    "DenseNet-121": _of(torchvision.models.densenet121),
    "LSTM": _of(models.lstm),
    "ResNet-50": _of(torchvision.models.resnet50),
    "GPT-2": _gpt2,
    "1B transformer": _transformer_1b,
    "ConvNeXt-T": _of(torchvision.models.convnext_tiny),
    "Swin-T": _of(torchvision.models.swin_t),
    "rows of 1,200 to 1,800": lambda: [(2000, width) for width in range(1200, 1900, 100)],
    "stacked experts": lambda: [(8, 1024, 2048)] * 2,
    "ViT-B/32": _of(torchvision.models.vit_b_32),
    "EfficientNetV2-S": _of(torchvision.models.efficientnet_v2_s),
    "Inception-v3": _of(lambda: torchvision.models.inception_v3(init_weights=False)),
    "embedding tables": lambda: [(250_000, 16)] * 4 + [(250_000, 1)] * 4,
    "ResNeXt-50": _of(torchvision.models.resnext50_32x4d),
    "VGG-11": _of(torchvision.models.vgg11),
    "Mamba-130M": _mamba,
}
