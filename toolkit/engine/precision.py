"""The precision in which a task's weights are kept."""

import itertools
import logging

import torch

from toolkit.config import CfgNode
from toolkit.tasks import Task
from toolkit.utils.errors import CAVEAT

logger = logging.getLogger(__name__)

_HALF = (torch.float16, torch.bfloat16)


def widen_trained_weights(task: Task, cfg: CfgNode, frozen_too: bool = False) -> None:
    """Under AMP, convert trained 16-bit weights to float32. Without AMP, warn about them.

    In 16 bits, most updates are too small to change a weight. `frozen_too` also converts the frozen
    weights, for use without autocast, where a model cannot mix types.
    """
    narrow = [p for p in task.parameters() if p.requires_grad and p.dtype in _HALF]
    if not narrow:
        return
    kind = str(narrow[0].dtype).removeprefix("torch.")
    if not cfg.SOLVER.AMP.ENABLED:
        logger.warning(
            "The model's weights are %s, in which small updates round to nothing. Set "
            "SOLVER.AMP.ENABLED true, which trains float32 weights at much the same speed.",
            kind,
            extra=CAVEAT,
        )
        return
    logger.info("The model's %s weights are trained in float32.", kind)
    for module in task.modules():
        own = list(module.parameters(recurse=False))
        if frozen_too or any(parameter.requires_grad for parameter in own):
            for tensor in itertools.chain(own, module.buffers(recurse=False)):
                if tensor.dtype in _HALF:
                    tensor.data = tensor.data.float()
