"""State that a method keeps from earlier batches, such as a queue or a running mean."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.engine import HookBase
from toolkit.utils import comm


class Memory(nn.Module):
    """A buffer that is updated from each step's whole batch, after the step.

    Every chunk of a step therefore sees the same value, and every process holds the same value, so
    the loss does not depend on how the batch is split. Make the memory an attribute of the task,
    and call `offer` in the loss. A subclass implements `updated`.

    Args:
        value: the initial contents.

    Attributes:
        value: the current contents, which checkpoints include.
    """

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value: Tensor = nn.Buffer(value)
        self._offered: dict[int, Tensor] = {}

    def offer(self, rows: range, values: Tensor) -> None:
        """Record one chunk's values for the update at the end of the step. Call this in the loss.

        Args:
            rows: the task's `rows`, which are the chunk's positions in the step's whole batch.
            values: a tensor (N, ...) with one entry for each of `rows`. It is stored detached.
        """
        self._offered[rows.start] = values.detach().float()

    def updated(self, values: Tensor) -> Tensor:
        """Compute the next value. Every process calls this, so it may communicate with the others.

        Args:
            values: everything that this process offered in the step, concatenated, in float32.

        Returns:
            The new `value`, which must be the same on every process.
        """
        raise NotImplementedError

    def finish_step(self, trained: bool) -> None:
        """Apply the step's update. The task's hook calls this after each step.

        Args:
            trained: False if the step was skipped because it was not finite. The offered values are
                then discarded.
        """
        if trained and self._offered:
            self.value = self.updated(torch.cat(list(self._offered.values())))
        self._offered = {}


class MemoryUpdate(HookBase):
    """Updates every `Memory` of the task with the step's batch."""

    def before_train(self) -> None:
        self.memories = [each for each in self.trainer.task.modules() if isinstance(each, Memory)]

    def after_step(self) -> None:
        for memory in self.memories:
            memory.finish_step("train" in self.trainer.stepped_phases)


class Queue(Memory):
    """A memory of the most recent vectors, scaled to unit length, with the newest first.

    `value` has the shape (`size`, `width`), and starts as random unit vectors.

    Args:
        size: the number of vectors to keep.
        width: the length of each vector.
    """

    def __init__(self, size: int, width: int) -> None:
        super().__init__(F.normalize(torch.randn(size, width)))

    def updated(self, values: Tensor) -> Tensor:
        newest = comm.all_gather_with_grad(F.normalize(values))
        return torch.cat([newest, self.value])[: len(self.value)].clone()


class RunningMean(Memory):
    """A memory of the exponential moving average of the batches' means.

    `value` has the shape (`width`,), and starts at 0.

    Args:
        width: the length of each vector.
        momentum: the fraction of the old value that each step keeps.

    Raises:
        ValueError: if `momentum` is not from 0 to 1.
    """

    def __init__(self, width: int, momentum: float = 0.9) -> None:
        if not 0 <= momentum <= 1:
            raise ValueError(f"a running mean's momentum must be from 0 to 1, not {momentum}")
        super().__init__(torch.zeros(width))
        self.momentum = momentum

    def updated(self, values: Tensor) -> Tensor:
        mean = comm.all_reduce_sum(values.sum(0)) / sum(comm.all_gather(len(values)))
        return mean.lerp(self.value, self.momentum)
