"""Models and losses."""

from . import hub, zoo  # noqa: F401  (`zoo` registers the models)
from .features import Features, forward_features, get_head, without_head
from .losses import dual_cutout_loss
from .macs import count_macs
from .modes import evaluation_mode
from .momentum import MomentumCopy
from .pretrained import (
    model_preprocessing,
    pretrained_weights_wanted,
    skip_pretrained_weights,
)
from .registry import LOSS_REGISTRY, MODEL_REGISTRY
from .whitening import PatchWhitening

__all__ = [
    "LOSS_REGISTRY",
    "MODEL_REGISTRY",
    "Features",
    "MomentumCopy",
    "PatchWhitening",
    "count_macs",
    "dual_cutout_loss",
    "evaluation_mode",
    "forward_features",
    "get_head",
    "hub",
    "model_preprocessing",
    "pretrained_weights_wanted",
    "skip_pretrained_weights",
    "without_head",
]
