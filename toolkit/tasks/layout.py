"""Choosing the memory layout in which a model gets its images: `MODEL.CHANNELS_LAST`."""

import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from toolkit.config import CfgNode
from toolkit.modeling import crashes_in_channels_last

logger = logging.getLogger(__name__)


def takes_channels_last(cfg: CfgNode, model: nn.Module, trial: Callable[[], Any]) -> bool:
    """Return `MODEL.CHANNELS_LAST`. For `auto`, find out whether the model works with that layout.

    Args:
        cfg: the run's config.
        model: the model, which is searched for layers on which torch is known to crash.
        trial: runs the model on channels-last images, and leaves no trace in it.
    """
    wanted = cfg.MODEL.CHANNELS_LAST
    if wanted != "auto":
        return bool(wanted)
    if crashes_in_channels_last(model):
        logger.info("Not using channels-last: torch crashes on the model's narrow shortcuts.")
        return False
    try:
        trial()
    except Exception as error:  # If the layout is not the cause, the first step fails too.
        logger.info(
            "Not using the faster channels-last layout: the model fails with it (%s).", error
        )
        return False
    return True
