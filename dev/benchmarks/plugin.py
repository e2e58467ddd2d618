"""What our command line needs to run a trial: its data, its model and its measuring hooks."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY, BatchPlan, Chunk, ResidentImages, TrainLoader
from toolkit.engine import HOOK_REGISTRY, HookBase
from toolkit.modeling import MODEL_REGISTRY
from toolkit.tasks import TASK_REGISTRY, Task
from toolkit.utils import Info, comm

from . import jobs
from .trial import Clock, Trial, memory_mib
from .workloads import BATCH, MEAN, STD, Empty, OneBatch, build_model


@DATASET_REGISTRY.register()
def bench_images() -> ResidentImages:
    with np.load(Trial.current().data) as arrays:
        images, labels = torch.from_numpy(arrays["images"]), torch.from_numpy(arrays["labels"])
    return ResidentImages(images[:, None], labels, list("0123456789"), [MEAN], [STD])


@DATASET_REGISTRY.register()
def bench_noise(count: int) -> ResidentImages:
    """Random images and labels in the shape of CIFAR-10."""
    images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    return ResidentImages(images, torch.arange(count) % 10, list("0123456789"))


@DATASET_REGISTRY.register()
def bench_rows() -> TensorDataset:
    return TensorDataset(*jobs.rows())


@MODEL_REGISTRY.register()
def bench_mlp() -> nn.Module:
    return jobs.mlp("small")


@MODEL_REGISTRY.register()
def bench_model() -> nn.Module:
    return build_model(Trial.current().workload)


class _ReadyBatches(TrainLoader):
    def steps(self, start: int) -> Iterator[list[Chunk]]:
        return itertools.repeat([Chunk(next(iter(OneBatch())), BATCH)])


@TASK_REGISTRY.register(name="bench_empty")
class EmptyTask(Task):
    needs_data = False

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        super().__init__(cfg, info)
        self.model = Empty()

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        return _ReadyBatches(plan)

    def loss(self, batch: Any) -> torch.Tensor:
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])


@HOOK_REGISTRY.register(name="bench_clock")
class Timed(HookBase):
    """Times the run. A trial of negative length is left to finish instead."""

    def before_train(self) -> None:
        self.clock = Clock(Trial.current())

    def after_step(self) -> None:
        if comm.is_main_process() and self.clock.trial.seconds >= 0:
            self.clock.tick()

    def after_train(self) -> None:
        self.clock.trial.report()


@HOOK_REGISTRY.register(name="bench_pause")
class Pause(HookBase):
    """How long training waits after each step that saves, and how long a bare copy takes."""

    def before_train(self) -> None:
        self.pauses: list[float] = []
        self.copies: list[float] = []

    def after_step(self) -> None:
        self.step_ended = time.monotonic()

    def before_step(self) -> None:
        trainer = self.trainer
        if trainer.iter and trainer.iter % trainer.cfg.SOLVER.CHECKPOINT_PERIOD == 0:
            self.pauses.append(time.monotonic() - self.step_ended)
        if (trainer.iter + 1) % trainer.cfg.SOLVER.CHECKPOINT_PERIOD == 0:
            started = time.monotonic()
            copies = [tensor.to("cpu", copy=True) for tensor in _state(trainer, gradients=False)]
            self.copies.append(time.monotonic() - started)
            del copies
        if len(self.pauses) == 5:
            Trial.current().report(pauses=self.pauses, copies=self.copies)


@HOOK_REGISTRY.register(name="bench_memory")
class Memory(HookBase):
    """Resident memory after a tenth of the run and at its end, and the size of the state."""

    def after_step(self) -> None:
        trainer = self.trainer
        if trainer.iter + 1 == max(trainer.max_iter // 10, 1):
            self.early = memory_mib()
        if trainer.is_last_step:
            parts = (t.to_local() if hasattr(t, "to_local") else t for t in _state(trainer, True))
            state = sum(part.nbytes for part in parts) / 2**20
            peak = torch.cuda.max_memory_allocated() / 2**20 if torch.cuda.is_initialized() else 0
            if comm.is_main_process():
                Trial.current().report(early=self.early, late=memory_mib(), state=state, gpu=peak)
            comm.synchronize()


def _state(trainer: Any, gradients: bool) -> Iterator[Any]:
    for weight, state in trainer.optimizers["model"].state.items():
        yield from (weight.detach(), *state.values(), *([weight.grad] if gradients else []))
