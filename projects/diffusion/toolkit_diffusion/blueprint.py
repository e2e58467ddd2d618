"""A denoiser's whole design as plain values, from which it can be built without its task."""

from collections.abc import Mapping
from typing import Any

import torch

from toolkit.config import CfgNode, build_component
from toolkit.modeling import MODEL_REGISTRY

from .denoiser import Denoiser


def build_denoiser(cfg: CfgNode, blueprint: Mapping[str, Any]) -> Denoiser:
    """An untrained denoiser.

    Args:
        blueprint: `network`, a model component; `facts`, offered to it; and `denoiser`, the other
            arguments of `Denoiser`.
    """
    facts = {**blueprint["facts"], "image_size": tuple(blueprint["facts"]["image_size"])}
    network = build_component(MODEL_REGISTRY, blueprint["network"], "MODEL", cfg=cfg, **facts)
    if cfg.MODEL.CHANNELS_LAST:  # true or auto
        network.to(memory_format=torch.channels_last)
    return Denoiser(network, **blueprint["denoiser"])
