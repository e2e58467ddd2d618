"""The hooks that run after each step of a self-supervised task."""

from typing import Any

import torch

from toolkit.engine import HookBase
from toolkit.utils import comm

from . import collapse
from .memory import Memory

# No collapse is reported in this first fraction of a run, because an untrained network can have a
# low spread too.
_SETTLING = 0.1


class MemoryUpdate(HookBase):
    """Updates every `Memory` of the task with the step's batch."""

    def before_train(self) -> None:
        self.memories = [each for each in self.trainer.task.modules() if isinstance(each, Memory)]

    def after_step(self) -> None:
        for memory in self.memories:
            memory.finish_step(trained="train" in self.trainer.stepped_phases)


class CollapseWatch(HookBase):
    """Logs `spread` and `dimensions` for the first view of the whole batch, every `LOG_PERIOD`."""

    def __init__(self) -> None:
        self.warned: list[str] = []

    # This is not saved, so a resumed run warns again and its results carry the warning too.
    transient_state = ("warned",)

    def after_step(self) -> None:
        trainer: Any = self.trainer
        chunks, trainer.task.outputs = list(trainer.task.outputs.values()), {}
        if not (chunks and trainer.stepped_phases and self.every(trainer.cfg.LOG_PERIOD)):
            return
        for name in chunks[0]:
            own = torch.cat([chunk[name][0] for chunk in chunks]).cpu()
            whole = torch.cat(comm.all_gather(own))
            measured = collapse.measure(whole)
            for key, value in measured.items():
                trainer.log(f"{name}/{key}", value, "latest")
            is_due = trainer.iter + 1 >= _SETTLING * trainer.max_iter and name not in self.warned
            if is_due and collapse.warn_if_collapsed(name, measured, len(whole), trainer.iter):
                self.warned.append(name)
