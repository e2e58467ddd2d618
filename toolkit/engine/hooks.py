"""The hooks that a config can name."""

from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.config import Count
from toolkit.modeling.modes import scratch_buffers
from toolkit.utils import Registry, UserError, comm, events, logger, torch_compat
from toolkit.utils.device import CPU

from .loop import HookBase

HOOK_REGISTRY = Registry("hook")
"""The subclasses of `HookBase` that the config key `HOOKS` can name."""


@HOOK_REGISTRY.register("profiler")
@dataclass(eq=False)
class Profiler(HookBase):
    """Records a profiler trace of a few steps, for Perfetto or chrome://tracing.

    Each rank writes `trace_rankN.json` and a table of its slowest operators, `summary_rankN.txt`,
    into `OUTPUT_DIR/profile/`.

    Args:
        start: the first step to trace, counted from 0.
        steps: the number of steps to trace.
        memory: whether to record memory allocations too.

    Raises:
        ValueError: if `start` is negative.
    """

    start: int = 10
    steps: Count = 5
    memory: bool = False

    def __post_init__(self) -> None:
        if self.start < 0:
            raise ValueError("start must be at least 0")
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
        rank = comm.get_rank()
        done = trainer.iter + 1 >= self.start + self.steps or trainer.is_last_step
        if self._profile is None or not done:
            return
        profile = self._profile
        self._profile = None
        profile.stop()
        path = trainer.output_dir / "profile" / f"trace_rank{rank}.json"
        path.parent.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(path))
        column = "self_cpu_time_total" if trainer.device == CPU else "self_device_time_total"
        table = profile.key_averages().table(sort_by=column, row_limit=15)
        path.with_name(f"summary_rank{rank}.txt").write_text(table)
        logger.info("Wrote the profiler trace %s.", path)


@HOOK_REGISTRY.register("precise_bn")
@dataclass(eq=False)
class PreciseBN(HookBase):
    """Measures BatchNorm's statistics anew before each evaluation (Wu and Johnson, 2021).

    Running averages lag behind the weights. This hook replaces them with the mean and variance of
    each layer's inputs over the coming training batches of all ranks, under the weights that will
    be scored. Frozen layers keep their statistics, and the training does not change.

    Args:
        steps: the number of batches to measure on.

    Raises:
        UserError: before training, if no BatchNorm layer trains, or the data is a stream.
    """

    steps: Count = 200

    def before_train(self) -> None:
        norms = (m for m in self.trainer.model.modules() if isinstance(m, torch_compat.BatchNorm))
        self._layers: list[Any] = [
            layer for layer in norms if layer.training and layer.track_running_stats
        ]
        if not self._layers:
            raise UserError("HOOKS: MODEL trains no BatchNorm layer, so remove precise_bn.")
        if self.trainer.loader.state_dict():
            raise UserError("HOOKS: precise_bn cannot read ahead in a stream. Remove it.")

    def before_eval(self) -> None:
        # For each layer and channel: the number of values, their sum, and the sum of their squares.
        sums = {layer: torch.zeros(3, layer.num_features).double() for layer in self._layers}

        def add(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            values = inputs[0].detach().transpose(0, 1).flatten(1).float()
            if values.numel():
                variance, mean = torch.stack(torch.var_mean(values, 1, correction=0)).cpu().double()
                sums[layer] += values.shape[1] * torch.stack([mean**0, mean, variance + mean**2])

        loop = self.trainer
        with (
            ExitStack() as hooks,
            torch.no_grad(),
            loop.optimization.placement.whole(),
            scratch_buffers(loop.task),
            loop.runtime.autocast(),
            events.muted(),
        ):
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(add))
            for chunks in islice(loop.loader.steps(loop.steps_done), self.steps):
                for phase, chunk in product(loop.task.phases(), chunks):
                    phase.loss(chunk.batch)
        for layer in self._layers:
            count, total, squares = comm.all_reduce_sum(sums[layer])
            if count.all():
                layer.running_mean.copy_(total / count)
                layer.running_var.copy_(squares / count - (total / count) ** 2)
