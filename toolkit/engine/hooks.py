"""The hooks that a config can name."""

import logging

import torch

from toolkit.utils import Registry, comm
from toolkit.utils.device import CPU

from .loop import HookBase

logger = logging.getLogger(__name__)

HOOK_REGISTRY = Registry("hook")
"""The subclasses of `HookBase` that the config key `HOOKS` can name."""


@HOOK_REGISTRY.register(name="profiler")
class Profiler(HookBase):
    """Records a profiler trace of a few steps, for Perfetto or chrome://tracing.

    Each rank writes `trace_rankN.json` and a table of its slowest operators, `summary_rankN.txt`,
    into `OUTPUT_DIR/profile/`.

    Args:
        start: the first step to trace, counted from 0.
        steps: the number of steps to trace.
        memory: whether to record memory allocations too.

    Raises:
        ValueError: if `start` is negative, or `steps` is less than 1.
    """

    def __init__(self, start: int = 10, steps: int = 5, memory: bool = False) -> None:
        if start < 0 or steps < 1:
            raise ValueError("start must be at least 0, and steps at least 1")
        self.start, self.steps, self.memory = start, steps, memory
        self._profile: torch.profiler.profile | None = None

    def before_train(self) -> None:
        if self.start >= self.trainer.max_iter:
            logger.warning("The profiler would start at step %d, after the run's end.", self.start)

    def before_step(self) -> None:
        if self._profile is None and self.start <= self.trainer.iter < self.start + self.steps:
            self._profile = torch.profiler.profile(record_shapes=True, profile_memory=self.memory)
            self._profile.start()

    def after_step(self) -> None:
        trainer = self.trainer
        done = trainer.iter + 1 >= self.start + self.steps or trainer.is_last_step
        if self._profile is None or not done:
            return
        profile, self._profile = self._profile, None
        profile.stop()
        path = trainer.output_dir / "profile" / f"trace_rank{comm.get_rank()}.json"
        path.parent.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(path))
        column = "self_cpu_time_total" if trainer.device == CPU else "self_device_time_total"
        table = profile.key_averages().table(sort_by=column, row_limit=15)
        path.with_name(f"summary_rank{comm.get_rank()}.txt").write_text(table)
        logger.info("Wrote the profiler trace %s.", path)
