"""The shortcuts that the engine offers: the channels-last layout, and faster CPU kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from toolkit.modeling.cpu_kernels import inference, library, products, substitution
from toolkit.tasks import Shortcut
from toolkit.utils import UserError, torch_compat
from toolkit.utils.device import CPU

from ..parallel.placement import Placement

_CRASHES = "torch can crash on the model's narrow 1×1 convolutions with a stride"
_RESHAPES = ("reshape", "reshape_as", "flatten.using_ints", "ravel", "contiguous")
_WATCHED = "layout_is_watched"  # A resumed run takes no trial, so `info` keeps this outcome.


class ChannelsLast(Shortcut):
    """Gives the model its images in the channels-last layout, which convolutions then keep.

    In that layout `reshape` may return a copy where it would have returned a view, so that a write
    to its result is lost. The proof judges the writes of the first step. If that has none, the
    later steps are watched for one.
    """

    name = "channels-last"
    key = "MODEL.CHANNELS_LAST"

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.task = placement.task
        self.on_cpu = placement.runtime.device == CPU
        self.required = placement.runtime.cfg.MODEL.CHANNELS_LAST is True
        self.trial_had_no_writes = self.task.info.get(_WATCHED, False)

    def switch(self, on: bool) -> None:
        self.task.channels_last = self.task.info["channels_last"] = on
        self.task.info[_WATCHED] = self.trial_had_no_writes
        is_compiled = self.placement.runtime.cfg.MODEL.COMPILE
        watches = on and self.trial_had_no_writes and not is_compiled
        self.placement.layout_watch = _refusing_lost_writes if watches else nullcontext
        # Converting the weights saves a copy, but breaks any optimizer or hook that flattens them
        # with `view`, so it is done only on request. FSDP refuses such weights.
        if self.required and not self.placement.sharded:
            layout = torch.channels_last if on else torch.contiguous_format
            for weight in self.task.model.parameters():
                if weight.ndim == 4:
                    weight.data = weight.data.contiguous(memory_format=layout)

    def obstacle(self) -> str | None:
        # The trial sees functional convolutions too, but not a layer that the first step skips.
        layers = [layer for layer in self.task.modules() if isinstance(layer, nn.Conv2d)]
        crashes = any(_crashes(each.in_channels, each.kernel_size, each.stride) for each in layers)
        return _CRASHES if self.on_cpu and crashes else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        def watch(
            x: Tensor, weight: Tensor, bias: object, stride: Sequence[int], *_: object
        ) -> None:
            if x.ndim == 4 and x.stride(1) == 1:
                self.was_taken = True
                if self.on_cpu and _crashes(x.shape[1], weight.shape[2:], stride):
                    raise RuntimeError(_CRASHES)

        self.was_taken = False
        with torch_compat.intercepting({"convolution": watch}), _reshaped_copies() as copies:
            yield
        self.trial_had_no_writes = not any(map(torch_compat.times_written, copies))


@contextmanager
def _reshaped_copies() -> Iterator[list[Tensor]]:
    """List an alias of each copy that the block makes by reshaping channels-last tensors."""
    copies: list[Tensor] = []

    def record(name: str, x: Tensor, *args: object, **kwargs: object) -> Tensor | None:
        is_plain = type(x) in (Tensor, torch_compat.WatchedTensor) and not x.is_inference()
        if not (is_plain and x.ndim == 4 and x.stride(1) == 1 and torch_compat.runs_eagerly()):
            return None
        result = getattr(x, name.partition(".")[0])(*args, **kwargs)
        if result.data_ptr() != x.data_ptr():
            # The alias shares the copy's count of writes, and lets go of its memory.
            alias = result.detach()
            alias.data = x.new_empty(0)
            copies.append(alias)
        return result

    handlers = {name: partial(record, name) for name in _RESHAPES}
    with torch_compat.intercepting(handlers, often=True):
        yield copies


@contextmanager
def _refusing_lost_writes() -> Iterator[None]:
    with _reshaped_copies() as copies:
        yield
    if any(map(torch_compat.times_written, copies)):
        raise UserError(
            "The model has begun to write in place into a reshaped activation. In the "
            "channels-last layout that is a copy, so the activation misses the write. No step has "
            "trained on that. Set MODEL.CHANNELS_LAST false, and resume."
        )


def _crashes(inputs: int, kernel: Sequence[int], stride: Sequence[int]) -> bool:
    """Return whether a convolution is a strided 1×1 one with 2 to 15 input channels.

    On AVX-512 CPUs, torch 2.14 can corrupt the heap in the backward pass of such a layer, if its
    input is channels-last. The crash was observed with 2 to 8 channels at 64×64 pixels.
    """
    return max(kernel) == 1 and max(stride) > 1 and 1 < inputs < 16


class CpuKernels(Shortcut):
    """Computes losses with the toolkit's own kernels."""

    name = "CPU kernels"
    key = "MODEL.CPU_KERNELS"

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.required = placement.runtime.cfg.MODEL.CPU_KERNELS is True

    def switch(self, on: bool) -> None:
        self.placement.kernels = substitution.cpu_kernels if on else nullcontext

    def obstacle(self) -> str | None:
        # Under `auto` the kernels are built at their first use, which a small model never reaches.
        if self.required and not library.obstacle():
            library.load()
        return library.obstacle()

    @contextmanager
    def watching(self) -> Iterator[None]:
        @contextmanager
        def kernels() -> Iterator[None]:
            with substitution.cpu_kernels() as graph:
                yield
            self.was_taken |= graph.used

        self.was_taken = False
        self.placement.kernels = kernels
        yield


class Products(Shortcut):
    """Multiplies large matrices with oneDNN. It is tried last, as only its own trial applies it."""

    name = "oneDNN's products"
    key = "MODEL.CPU_KERNELS"

    def __init__(self, placement: Placement) -> None:
        self.placement = placement

    def switch(self, on: bool) -> None:
        context = partial(torch_compat.intercepting, products.HANDLERS, often=True)
        self.placement.products = context if on else nullcontext

    @contextmanager
    def watching(self) -> Iterator[None]:
        earlier = products.Product.calls
        with self.placement.products():
            yield
        self.was_taken = products.Product.calls > earlier


def shortcuts_for(placement: Placement) -> list[Shortcut]:
    """Return the shortcuts that the config allows and the task can take, in order of trial."""
    task = placement.task
    runtime = placement.runtime
    shortcuts: list[Shortcut] = []
    if task.offers_channels_last and runtime.cfg.MODEL.CHANNELS_LAST is not False:
        shortcuts.append(ChannelsLast(placement))
    allowed = runtime.device == CPU and inference.are_allowed(runtime.cfg)
    if allowed and substitution.can_profit(task):
        shortcuts.append(CpuKernels(placement))
    shortcuts += task.shortcuts()
    if allowed and products.can_profit(task):
        shortcuts.append(Products(placement))
    return shortcuts
