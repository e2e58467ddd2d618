"""Finding the encoder in a checkpoint that the original code of MoCo, SwAV, MoBY or DINO saved."""

import re
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from toolkit.utils import State, UserError, log_caveat, torch_compat

from .files import Checkpoint
from .lazy import read_all

_IMAGENET = {"in_channels": 3, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_VIT_S_WIDTH = 384
_MOCO_V3_VIT_S = ("vit_small", "vit_conv_small")


class Layout(NamedTuple):
    """Where a method's checkpoints keep the encoder that was trained by gradient descent.

    Attributes:
        method: the method's name, for messages.
        prefix: how the names of the encoder's weights begin.
        marks: prefixes that identify the method: some weight's name begins with one of them.
        projection: the layers under `prefix` that were used only for pretraining.
        heads: the number of attention heads in the method's ViT-S.
    """

    method: str
    prefix: str
    marks: tuple[str, ...]
    projection: tuple[str, ...] = ("fc.", "head.")
    heads: int | None = None


_MOCO_V3 = Layout("MoCo v3", "base_encoder.", ("base_encoder.",), heads=12)
# Many programs name a part `encoder`, so that name alone says nothing of how it was trained.
_ANY_ENCODER = Layout("an encoder", "encoder.", ("encoder.",), projection=())
_LAYOUTS = (
    Layout("MoCo", "encoder_q.", ("encoder_q.",)),
    _MOCO_V3,
    Layout("MoBY", "encoder.", ("encoder_k.", "projector_k."), heads=6),
    Layout("DINO", "student.backbone.", ("student.backbone.",), heads=6),
    Layout("DINO", "backbone.", ("head.last_layer.",), heads=6),  # the student or teacher alone
    Layout("SwAV", "", ("projection_head.", "prototypes."), ("projection_head.", "prototypes.")),
    _ANY_ENCODER,
)


def find_layout(names: Collection[str], own: Collection[str] = ()) -> Layout | None:
    """Return the layout that a file's weight `names` match, or None.

    The result is also None if the model's `own` names match that layout, because the model then
    needs more than the encoder.
    """
    for layout in _LAYOUTS:
        if _has(names, layout.marks) and _has(names, layout.prefix):
            return None if _has(own, layout.marks) or _has(own, layout.prefix or ()) else layout
    return None


def _has(names: Collection[str], start: str | tuple[str, ...]) -> bool:
    return any(name.startswith(start) for name in names)


def normalization(names: Collection[str]) -> State:
    """Return ImageNet's statistics if `names` are from one of these methods, which all use them."""
    layout = find_layout(names) or _ANY_ENCODER
    stems = f"{layout.prefix}conv1.", f"{layout.prefix}patch_embed."
    return _IMAGENET if layout is not _ANY_ENCODER and _has(names, stems) else {}


def with_timm_swin_names(weights: State, own: State) -> State:
    """Rename the original Swin's weights to timm's names, if the model is timm's.

    The original merges patches at the end of a stage, and timm at the start of the next stage.
    """
    first = "layers.0.downsample.reduction.weight"
    if first not in weights or first in own:
        return weights
    return {
        re.sub(r"^layers\.(\d+)(?=\.downsample)", lambda m: f"layers.{int(m[1]) + 1}", name): value
        for name, value in weights.items()
        if not name.endswith(("relative_position_index", "attn_mask"))
    }


def check_attention_heads(
    model: nn.Module, weights: State, layout: Layout | None, checkpoint: Checkpoint
) -> None:
    """Check that a ViT-S has as many attention heads as the weights were trained with.

    A ViT's weights have the same shapes for any number of heads, so wrong ones would load silently.

    Args:
        model: the model that the weights are for.
        weights: the weights that will be loaded, by name.
        layout: the layout of the whole file.
        checkpoint: the file. MoCo names the network in its entry `arch`.

    Raises:
        UserError: if the weights are certainly MoCo v3's ViT-S, and `model` does not have 12 heads.
            An uncertain case gets a warning.
    """
    positions = weights.get("pos_embed")
    counts = (getattr(module, "num_heads", None) for module in model.modules())
    heads = next((count for count in counts if isinstance(count, int)), None)
    if not heads or getattr(positions, "shape", ())[2:] != (_VIT_S_WIDTH,):
        return
    arch = checkpoint.state.get("arch")
    is_sure = layout is _MOCO_V3 and arch is None
    layout = _MOCO_V3 if _is_moco_v3_table(positions) else layout
    if layout is None or layout.heads in (None, heads):
        return
    message = (
        f"{layout.method}'s ViT-S, which has {layout.heads} attention heads, but the model has "
        f"{heads}. The shapes fit, yet the features would be wrong. For a timm model, set "
        f"MODEL.ARGS.options.num_heads {layout.heads}."
    )
    if is_sure or (layout is _MOCO_V3 and arch in _MOCO_V3_VIT_S):
        raise UserError(f"{checkpoint.path} holds {message}")
    log_caveat("%s seems to hold %s", checkpoint.path, message)


def _is_moco_v3_table(positions: Tensor | None) -> bool:
    """Recognise MoCo v3 by its fixed sine and cosine positions, even in renamed weights."""
    quarter = _VIT_S_WIDTH // 4
    with torch_compat.without_dispatch_modes():
        angles = 10_000 ** -(torch.arange(quarter) / quarter)
        # This is the second patch of the first row. MAE's table has the two halves exchanged.
        expected = torch.cat(
            [torch.zeros(quarter), torch.ones(quarter), angles.sin(), angles.cos()]
        )
        table = read_all(positions)[0].float()
        return len(table) > 2 and torch.allclose(table[2], expected, atol=0.01)
