"""Networks whose blocks begin with BN and ReLU, and whose shortcuts are left clean.

Pre-activation ResNet (He et al., 2016), its squeeze-and-excitation form (Hu et al., 2018) and the
wide ResNet (Zagoruyko and Komodakis, 2016).
"""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from toolkit.modeling.registry import MODEL_REGISTRY
from toolkit.modeling.zoo.blocks import (
    Classifier,
    Init,
    Residual,
    conv,
    conv_chain,
    he_init,
    imagenet_stem,
    norm_relu,
    optional_dropout,
)
from toolkit.modeling.zoo.layout import (
    BASIC_DEPTHS,
    Stem,
    build_stages,
    require_positive,
    residual_layout,
    stage_sizes,
    stem_width,
)


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that is computed from the means of all channels."""

    def __init__(self, width: int, reduction: int) -> None:
        super().__init__()
        hidden = max(width // reduction, 1)
        self.gate = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, width), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3)))[:, :, None, None]


@MODEL_REGISTRY.register()
def preact_resnet(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 20,
    stem: Stem = "small",
    blocks: Sequence[int] | None = None,
    bottleneck: bool | None = None,
    width: int | None = None,
    preact_stages: Sequence[bool] | None = None,
    first_relu: bool = True,
    last_norm: bool = False,
    se_reduction: int | None = None,
    init: Init = "fan_out",
) -> Classifier:
    """Pre-activation ResNet.

    Args:
        preact_stages: for each stage, whether its first block's shortcut starts after that
            block's first BN and ReLU. By default they all do.
        first_relu: keep the first ReLU of the other blocks.
        last_norm: end each branch with BN.
        se_reduction: gate each branch by squeeze-and-excitation with this reduction.
    """
    sizes, bottleneck = residual_layout(depth, stem, blocks, bottleneck)
    base = stem_width(width, stem)
    shared = [True] * len(sizes) if preact_stages is None else preact_stages
    if len(shared) != len(sizes):
        raise ValueError(f"preact_stages needs {len(sizes)} flags, one per stage, not {shared}")
    if se_reduction is not None:
        require_positive(se_reduction=se_reduction)

    def block(inputs: int, stride: int, stage: int, index: int) -> tuple[nn.Module, int]:
        inner = base * 2**stage
        outputs = inner * (4 if bottleneck else 1)
        chain = conv_chain(inputs, inner, outputs, stride, bottleneck)
        if last_norm:
            chain.append(nn.BatchNorm2d(outputs))
        if se_reduction is not None:
            chain.append(SqueezeExcite(outputs, se_reduction))
        share = shared[stage] and index == 0
        return _block(chain, inputs, outputs, stride, share, first_relu), outputs

    return he_init(_network(num_classes, in_channels, stem, sizes, base, block), init)


@MODEL_REGISTRY.register()
def se_resnet(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 110,
    stem: Stem = "small",
    blocks: Sequence[int] | None = None,
    bottleneck: bool | None = None,
    width: int | None = None,
    preact_stages: Sequence[bool] | None = None,
    first_relu: bool = True,
    last_norm: bool = False,
    reduction: int = 16,
) -> Classifier:
    """Pre-activation ResNet with squeeze-and-excitation. See `preact_resnet` for the arguments."""
    require_positive(reduction=reduction)
    shape = depth, stem, blocks, bottleneck, width
    return preact_resnet(
        num_classes, in_channels, *shape, preact_stages, first_relu, last_norm, reduction
    )


@MODEL_REGISTRY.register()
def wrn(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 28,
    widening: int = 10,
    stem: Stem = "small",
    blocks: Sequence[int] | None = None,
    width: int | None = None,
    dropout: float = 0.0,
    init: Init = "fan_in",
) -> Classifier:
    """Wide ResNet WRN-`depth`-`widening`."""
    require_positive(widening=widening)
    sizes = stage_sizes(depth, stem, blocks, 2, 4, BASIC_DEPTHS)
    base = stem_width(width, stem)

    def block(inputs: int, stride: int, stage: int, _: int) -> tuple[nn.Module, int]:
        outputs = base * widening * 2**stage
        chain = conv_chain(inputs, outputs, outputs, stride, bottleneck=False)
        chain[1:1] = optional_dropout(dropout)
        return _block(chain, inputs, outputs, stride, share=inputs != outputs), outputs

    return he_init(_network(num_classes, in_channels, stem, sizes, base, block), init)


def _block(
    chain: list[nn.Module], inputs: int, outputs: int, stride: int, share: bool, relu: bool = True
) -> Residual:
    """Put BN and ReLU before `chain`, and before the shortcut too if they are to `share` them."""
    shortcut = [conv(inputs, outputs, 1, stride)] if inputs != outputs else []
    if share:
        return Residual(chain, shortcut, before=norm_relu(inputs))
    return Residual([*(norm_relu(inputs) if relu else [nn.BatchNorm2d(inputs)]), *chain], shortcut)


def _network(
    num_classes: int,
    in_channels: int,
    stem: Stem,
    sizes: Sequence[int],
    width: int,
    block: Callable[[int, int, int, int], tuple[nn.Module, int]],
) -> Classifier:
    large = stem == "imagenet"
    first = imagenet_stem(in_channels, width) if large else [conv(in_channels, width, 3)]
    stages, features = build_stages(sizes, width, block)
    return Classifier([nn.Sequential(*first), *stages, *norm_relu(features)], features, num_classes)
