"""Models and losses."""

from toolkit.modeling import zoo  # noqa: F401  (registers the models)
from toolkit.modeling.features import Features, forward_features, get_head
from toolkit.modeling.losses import dual_cutout_loss
from toolkit.modeling.macs import count_macs
from toolkit.modeling.pretrained import (
    model_preprocessing,
    pretrained_weights_wanted,
    skip_pretrained_weights,
)
from toolkit.modeling.registry import LOSS_REGISTRY, MODEL_REGISTRY

from . import hub
from .backbone import without_head
from .modes import evaluation_mode
from .momentum import MomentumCopy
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
