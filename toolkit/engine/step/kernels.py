"""`MODEL.CPU_KERNELS`: deciding whether a run uses the toolkit's CPU kernels."""

import logging

from toolkit.engine.runtime import Runtime
from toolkit.modeling.cpu_kernels import library, substitution
from toolkit.tasks import Task
from toolkit.utils import UserError
from toolkit.utils.device import CPU

logger = logging.getLogger(__name__)


def uses_cpu_kernels(task: Task, runtime: Runtime) -> bool:
    """Whether the task's losses are to be computed with the CPU kernels.

    Raises:
        UserError: if `MODEL.CPU_KERNELS` is true, but this machine cannot build the kernels.
    """
    if runtime.device != CPU or not runtime.wants_cpu_kernels or not substitution.can_profit(task):
        return False
    obstacle = library.obstacle()
    # Under `auto` the kernels are built at their first use, which a small model never reaches.
    if runtime.cfg.MODEL.CPU_KERNELS is True and (obstacle or library.load() is None):
        obstacle = obstacle or "the kernels could not be built"
        raise UserError(f"MODEL.CPU_KERNELS is true, but {obstacle}. Set it to auto or false.")
    if obstacle:
        logger.info("Not using the faster CPU kernels (MODEL.CPU_KERNELS): %s.", obstacle)
    return not obstacle
