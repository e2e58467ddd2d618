"""What happens after each step of a self-supervised task."""

from typing import Any

import torch

from toolkit.engine import HookBase
from toolkit.utils import comm

from . import collapse
from .memory import Memory

_SETTLING = 0.1  # the share of a run in which a low spread may still be the untrained network's


class MemoryUpdate(HookBase):
    """Lets every `Memory` of the task take in the step's batch."""

    def before_train(self) -> None:
        self.memories = [each for each in self.trainer.task.modules() if isinstance(each, Memory)]

    def after_step(self) -> None:
        for memory in self.memories:
            memory.finish_step(trained="train" in self.trainer.stepped_phases)


class CollapseWatch(HookBase):
    """At each row of the log, measures the outputs for the first view of the whole batch."""

    def __init__(self) -> None:
        self.warned: list[str] = []

    transient_state = ("warned",)  # a resumed run warns again, so that its results carry the caveat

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
