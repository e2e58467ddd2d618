"""Detecting a loss that is treated as a mean over samples, but is not one."""

import copy
import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.config import CfgNode
from toolkit.modeling.modes import scratch_buffers
from toolkit.utils import comm, events, seeding
from toolkit.utils.errors import CAVEAT
from toolkit.utils.tree import map_tensors

from .losses import counter_of, is_summed, total_key

logger = logging.getLogger(__name__)

_ROUNDING = 1e-3


class MeanTrial:
    """Tests once whether a loss is a mean over samples, and warns if it is not.

    Chunks and ranks are weighted by their numbers of samples, unless the loss has a count of its
    own. That is right only for a mean. So if the batch is split, the loss of one chunk is compared
    with the weighted mean of the losses of two unequal parts of that chunk.
    """

    def __init__(self, cfg: CfgNode, criterion: Any) -> None:
        self.criterion = criterion
        splits = cfg.SOLVER.ACCUMULATION_STEPS * comm.get_world_size()
        is_known = counter_of(criterion, cfg.RULES) or is_summed(criterion, cfg.RULES)
        # All ranks must decide alike, in case the loss communicates.
        is_divisible = splits > 1 and cfg.SOLVER.IMS_PER_BATCH // splits >= 2
        self.is_due = cfg.RULES > 1 and is_divisible and not (is_known or cfg.DISTRIBUTED.FSDP)

    def __call__(self, task: nn.Module, outputs: Any, targets: Any) -> None:
        if not (self.is_due and torch.is_grad_enabled()):
            return
        self.is_due = False
        tensors: list[Tensor] = []
        map_tensors(tensors.append, (outputs, targets))
        sizes = {len(each) if each.ndim else 0 for each in tensors}
        if len(sizes) != 1 or (size := sizes.pop()) < 2:
            return  # The tensors have no common first axis to split into samples.
        cut, gathers = max(size // 3, 1), comm.gathers_with_grad
        try:
            with scratch_buffers(task):  # A loss function may call the task's modules.
                whole, again, head, tail = self._values(
                    (outputs, targets), [slice(None), slice(None), slice(cut), slice(cut, None)]
                )
        except Exception:  # A correct loss may need a whole batch, or may not be copyable.
            return
        if not math.isclose(whole, again, rel_tol=1e-6) or comm.gathers_with_grad != gathers:
            return  # The loss is random or keeps state, or it gathers the whole batch anyway.
        mean = (head * cut + tail * (size - cut)) / size
        if math.isclose(whole, mean, rel_tol=_ROUNDING, abs_tol=1e-6):
            return
        logger.warning(
            "The loss is not a mean over samples (%.4g for a chunk, but %.4g for its parts), so "
            "training depends on the number of processes and on SOLVER.ACCUMULATION_STEPS. %s",
            *(whole, mean),
            'It is a sum: give it the attribute reduction = "sum".'
            if math.isclose(whole, head + tail, rel_tol=_ROUNDING)
            else "If it ignores or weights targets, give it a `count(targets)`. If it compares "
            "samples, gather them with comm.all_gather_with_grad.",
            extra=CAVEAT,
        )

    def _values(self, arguments: tuple[Any, Any], parts: list[slice]) -> list[float]:
        """Return the loss of each of `parts`, computed without affecting training."""
        criterion = copy.deepcopy(self.criterion)
        if isinstance(criterion, nn.Module):
            criterion.eval()
        values = []
        with torch.no_grad(), seeding.isolated_rng(), events.muted(), comm.alone():
            for rows in parts:
                loss = criterion(*_rows_of(arguments, rows))
                if isinstance(loss, Mapping):
                    loss = loss[key] if (key := total_key(loss)) else sum(loss.values())
                values.append(float(loss))
        return values


def _rows_of(tree: Any, rows: slice) -> Any:
    """Copy these rows, since a loss may work in place. Half precision becomes float32."""

    def take(tensor: Tensor) -> Tensor:
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor[rows].to(torch.float32 if is_half else tensor.dtype, copy=True)

    return map_tensors(take, tree)
