"""The layers that the model families share."""

from collections.abc import Iterable, Sequence
from typing import Literal

from torch import Tensor, nn

Init = Literal["fan_in", "fan_out"]


class Classifier(nn.Module):
    """An image classifier in three parts, which is what every built-in model returns.

    `body` computes a feature map, `neck` reduces the map to a vector of `width` features, and the
    linear layer `head` computes the logits. The default neck is global average pooling.
    """

    def __init__(
        self,
        body: Iterable[nn.Module],
        width: int,
        num_classes: int,
        neck: Iterable[nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        self.neck = nn.Sequential(*(global_average() if neck is None else neck))
        self.head = nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.neck(self.body(images)))


class Residual(nn.Module):
    """Computes `after(branch(x) + shortcut(x))`, where x is `before(input)`."""

    def __init__(
        self,
        branch: Sequence[nn.Module],
        shortcut: Sequence[nn.Module] = (),
        before: Sequence[nn.Module] = (),
        after: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.before = nn.Sequential(*before)
        self.branch = nn.Sequential(*branch)
        self.shortcut = nn.Sequential(*shortcut)
        self.after = nn.Sequential(*after)

    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x)
        return self.after(self.branch(x) + self.shortcut(x))


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """A convolution without bias that keeps the map's size, apart from its stride."""
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def norm_relu(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


def optional_dropout(p: float) -> list[nn.Module]:
    return [nn.Dropout(p)] if p else []


def global_average() -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def imagenet_stem(inputs: int, outputs: int) -> list[nn.Module]:
    """The first layers of an ImageNet model, which shrink the height and width to a quarter."""
    return [conv(inputs, outputs, 7, stride=2), *norm_relu(outputs), nn.MaxPool2d(3, 2, padding=1)]


def conv_chain(
    inputs: int, inner: int, outputs: int, stride: int, bottleneck: bool, groups: int = 1
) -> list[nn.Module]:
    """The convolutions of a residual branch, with BatchNorm and ReLU between them.

    They are two 3x3 convolutions, or with `bottleneck` a 1x1, a 3x3 and a 1x1 convolution.
    """
    if not bottleneck:
        return [conv(inputs, inner, 3, stride), *norm_relu(inner), conv(inner, outputs, 3)]
    return [
        conv(inputs, inner, 1),
        *norm_relu(inner),
        conv(inner, inner, 3, stride, groups),
        *norm_relu(inner),
        conv(inner, outputs, 1),
    ]


def he_init(model: Classifier, mode: Init) -> Classifier:
    """Draw convolution and linear weights from N(0, 2 / fan), and zero the linear biases."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, mode=mode)
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)
    return model
