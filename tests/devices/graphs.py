"""A plugin that gives the stand-in the graphs of `torch.cuda`, under the same names.

As on a GPU, a capture changes no memory and draws no numbers, and it refuses waits and copies from
the host. A replay runs the recorded kernels on the recorded memory, and none of the caller's code.
"""

import contextlib
import warnings

import torch

from toolkit.testing.stand_in import DeviceRuleError, kernels, ledger
from toolkit.testing.stand_in.memory import as_device, as_host, is_on_device
from toolkit.utils.tree import map_tensors, tensors_in

find_kernel, note_wait = kernels._kernel, ledger.note_wait


def pinned_down(tensor):
    """What a kernel keeps: the address of a tensor on the device, or a value from the host."""
    return as_device(as_host(tensor)) if is_on_device(tensor) else tensor.clone()


class Graph:
    capturing = None
    sync_debug_mode = 0

    def __init__(self):
        self.kernels = []
        self.undo = contextlib.ExitStack()

    def record(self, name, kernel, args, kwargs):
        """The kernel runs to give its results a shape, but its writes are undone afterwards."""
        given = tensors_in([args, kwargs])
        if name in ("aten::copy_", "aten::_to_copy") and any(each.is_cpu for each in given):
            raise DeviceRuleError("Cannot copy between CPU and CUDA tensors during capture")
        for memory in map(as_host, filter(is_on_device, given)):
            if 0 not in memory.stride():
                self.undo.callback(memory.copy_, memory.clone())
        results = kernel(*args, **kwargs)
        self.kernels.append((kernel, *map_tensors(pinned_down, (args, kwargs, results))))
        return results

    def replay(self):
        for kernel, args, kwargs, results in self.kernels:
            found = tensors_in(kernel(*args, **kwargs))
            for fixed, new in zip(tensors_in(results), found, strict=True):
                as_host(fixed).copy_(as_host(new))


@contextlib.contextmanager
def graph(recorded, stream, capture_error_mode):
    with recorded.undo as undo:
        undo.callback(kernels.generator.set_state, kernels.generator.get_state())
        undo.callback(setattr, Graph, "capturing", None)
        Graph.capturing = recorded
        yield


def find_or_record(name):
    kernel = find_kernel(name)
    if Graph.capturing and kernel.func is kernels._compute:  # A view launches no kernel.
        return lambda *args, **kwargs: Graph.capturing.record(name, kernel, args, kwargs)
    return kernel


def wait(reason):
    if Graph.capturing:
        raise DeviceRuleError("operation not permitted when stream is capturing")
    if Graph.sync_debug_mode and reason != "synchronize":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    note_wait(reason)


kernels._kernel, ledger.note_wait = find_or_record, wait
vars(torch.standin).update(
    CUDAGraph=Graph,
    graph=graph,
    Stream=object,
    stream=contextlib.nullcontext,
    set_sync_debug_mode=lambda mode: setattr(Graph, "sync_debug_mode", mode),
)
