"""What a method remembers of earlier batches."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.utils import comm


class Memory(nn.Module):
    """A buffer, `value`, that learns from each step's whole batch once the step is over.

    Every chunk of a step therefore sees one value, and every process keeps the same, so the loss
    does not depend on how the batch is split. A subclass writes `updated`.
    """

    value: Tensor

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.register_buffer("value", value)
        self._offered: dict[int, Tensor] = {}

    def offer(self, rows: range, values: Tensor) -> None:
        """Call it in the loss, with the task's `rows` and one entry of `values` for each."""
        self._offered[rows.start] = values.detach().float()

    def updated(self, values: Tensor) -> Tensor:
        """The next value, given what this process offered. Every process calls it."""
        raise NotImplementedError

    def finish_step(self, trained: bool) -> None:
        """A step that was skipped for not being finite leaves no trace."""
        offered, self._offered = self._offered, {}
        if trained and offered:
            self.value = self.updated(torch.cat(list(offered.values())))


class Queue(Memory):
    """The latest `size` vectors as unit vectors (size, width), newest first. They start random."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__(F.normalize(torch.randn(size, width)))

    def updated(self, values: Tensor) -> Tensor:
        size = len(self.value)
        newest = comm.all_gather_with_grad(F.normalize(values))[:size]
        return torch.cat([newest, self.value[: size - len(newest)]])


class RunningMean(Memory):
    """A moving average (width,) of the batches' means. It starts at 0."""

    def __init__(self, width: int, momentum: float = 0.9) -> None:
        if not 0 <= momentum <= 1:
            raise ValueError(f"a running mean's momentum must be from 0 to 1, not {momentum}")
        super().__init__(torch.zeros(width))
        self.momentum = momentum

    def updated(self, values: Tensor) -> Tensor:
        mean = comm.all_reduce_sum(values.sum(0)) / sum(comm.all_gather(len(values)))
        return mean.lerp(self.value, self.momentum)
