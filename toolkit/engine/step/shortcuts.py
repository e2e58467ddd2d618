"""The shortcuts that the engine offers: the channels-last layout, and the CPU kernels."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from toolkit.engine.parallel.placement import Placement
from toolkit.modeling.cpu_kernels import library, substitution
from toolkit.modeling.memory_format import crashes_in_channels_last, is_narrow_shortcut
from toolkit.tasks import Shortcut
from toolkit.utils import torch_compat
from toolkit.utils.device import CPU

_CRASHES = "torch can crash on the model's narrow 1×1 convolutions with a stride"


class ChannelsLast(Shortcut):
    """Gives the model its images in the channels-last layout, which convolutions then keep."""

    name, key = "channels-last", "MODEL.CHANNELS_LAST"

    def __init__(self, placement: Placement) -> None:
        self.task, self.on_cpu = placement.task, placement.runtime.device == CPU
        self.required = placement.runtime.cfg.MODEL.CHANNELS_LAST is True
        # Converting the weights saves a copy, but breaks any optimizer or hook that flattens them
        # with `view`, so it is done only on request. FSDP refuses such weights.
        self.converts_weights = self.required and not placement.sharded

    def switch(self, on: bool) -> None:
        self.task.channels_last = self.task.info["channels_last"] = on
        if self.converts_weights:
            layout = torch.channels_last if on else torch.contiguous_format
            for weight in self.task.model.parameters():
                if weight.ndim == 4:
                    weight.data = weight.data.contiguous(memory_format=layout)

    def obstacle(self) -> str | None:
        return _CRASHES if self.on_cpu and crashes_in_channels_last(self.task) else None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def watch(x: Tensor, weight: Tensor, bias: Any, stride: Sequence[int], *_: Any) -> None:
            if x.ndim == 4 and x.stride(1) == 1:
                self.was_taken = True
                if self.on_cpu and is_narrow_shortcut(x.shape[1], weight.shape[2:], stride):
                    raise RuntimeError(_CRASHES)

        self.was_taken = False
        with torch_compat.intercepting({"convolution": watch}):
            yield


class CpuKernels(Shortcut):
    """Computes losses with the toolkit's own kernels."""

    name, key = "CPU kernels", "MODEL.CPU_KERNELS"

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.required = placement.runtime.cfg.MODEL.CPU_KERNELS is True

    def switch(self, on: bool) -> None:
        self.placement.kernels = substitution.cpu_kernels if on else contextlib.nullcontext

    def obstacle(self) -> str | None:
        # Under `auto` the kernels are built at their first use, which a small model never reaches.
        if self.required and not library.obstacle():
            library.load()
        return library.obstacle()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        @contextlib.contextmanager
        def kernels() -> Iterator[None]:
            with substitution.cpu_kernels() as graph:
                yield
            self.was_taken |= graph.used

        self.was_taken, self.placement.kernels = False, kernels
        yield


def shortcuts_for(placement: Placement) -> list[Shortcut]:
    """Return the shortcuts that the config allows and the task can take, in order of trial."""
    task, model = placement.task, placement.runtime.cfg.MODEL
    shortcuts: list[Shortcut] = []
    if task.offers_channels_last and model.CHANNELS_LAST is not False:
        shortcuts.append(ChannelsLast(placement))
    wanted = not model.COMPILE if model.CPU_KERNELS == "auto" else model.CPU_KERNELS
    if wanted and placement.runtime.device == CPU and substitution.can_profit(task):
        shortcuts.append(CpuKernels(placement))
    return shortcuts + task.shortcuts()
