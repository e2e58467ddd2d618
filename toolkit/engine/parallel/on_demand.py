"""Evaluating a sharded task, when the ranks do different amounts of work.

FSDP gathers a unit's parameters when all ranks reach that unit together. In an evaluation they do
not: the ranks' shares of the data are uneven, generated texts differ in length, and rank 0 may draw
samples alone. So here a rank asks for a parameter at the moment it uses it. A rank that needs
nothing more keeps serving the others' requests, before any other communication and before it leaves
the evaluation.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from toolkit.checkpoint.lazy import LazyTensor
from toolkit.checkpoint.shards import is_sharded
from toolkit.utils import Settings, comm, torch_compat

from .placement import substitute

# The size of the cache of recently used parameters, which lets a small model be gathered only once.
KEPT_BYTES = 32 << 20
_NOTHING = -1


@contextmanager
def parameters_on_demand(module: nn.Module, group: Any, timeout: float) -> Iterator[None]:
    """Replace a module's sharded parameters with whole ones that are gathered when they are used.

    Every rank must enter and leave the context together.

    Args:
        module: the module whose parameters are replaced.
        group: a gloo group that is used for nothing else, with the timeout `LONG_TIMEOUT`.
        timeout: the seconds for which a rank waits for the others, except at a barrier.
    """
    sharded = [parameter for parameter in module.parameters() if is_sharded(parameter)]
    gatherer = _Gatherer(sharded, group, timedelta(seconds=timeout))
    lazy = {
        parameter: LazyTensor.like(
            parameter, partial(gatherer.fetch, number), parameter.device
        ).requires_grad_(parameter.requires_grad)
        for number, parameter in enumerate(sharded)
    }
    with substitute(module, lazy) as undo:
        if sharded:  # If there are none, an enclosing call has already replaced them.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(gatherer)
        undo.callback(gatherer.kept.clear)
        undo.callback(gatherer.changed.clear)
        yield
    if sharded:
        gatherer.serve(gatherer.timeout)


class _Gatherer(torch_compat.DispatchMode):
    def __init__(self, parameters: list[Any], group: Any, timeout: timedelta) -> None:
        super().__init__()
        self.parameters = parameters
        self.group = group
        self.timeout = timeout
        self.kept: OrderedDict[int, Tensor] = OrderedDict()
        self.changed: dict[int, Tensor] = {}

    def intercept(self, operator: Any, args: tuple[Any, ...], kwargs: Settings) -> Any:
        if "c10d" in getattr(operator, "namespace", ""):
            name = operator.overloadpacket.__name__
            if not name.startswith(("send", "recv", "wait", "_wrap")):
                # Ranks wait at a barrier for as long as rank 0 needs to download or fill a cache.
                self.serve(comm.LONG_TIMEOUT if name == "barrier" else self.timeout)
        return operator(*args, **kwargs)

    def serve(self, timeout: timedelta) -> None:
        """Take part in the other ranks' gathers, until no rank asks for a parameter."""
        while self._exchange(_NOTHING, timeout):
            pass

    def fetch(self, number: int, rows: slice | None) -> Tensor:
        if number in self.changed:
            return self.changed[number]
        if number not in self.kept:
            self._make_room()
            self._exchange(number, self.timeout)
        self.kept.move_to_end(number)
        return self.kept[number]

    def _make_room(self) -> None:
        size = sum(tensor.nbytes for tensor in self.kept.values())
        while size > KEPT_BYTES:
            number, tensor = self.kept.popitem(last=False)
            size -= tensor.nbytes
            # The evaluation changed this tensor, so keep it until the end.
            if torch_compat.times_written(tensor):
                self.changed[number] = tensor

    def _exchange(self, wanted: int, timeout: timedelta) -> bool:
        """Gather every parameter that some rank wants now. Return whether there was any."""
        with torch.inference_mode(False), torch.no_grad():
            requests = [torch.tensor(_NOTHING) for _ in range(self.group.size())]
            dist.all_gather(requests, torch.tensor(wanted), self.group, async_op=True).wait(timeout)
            numbers = sorted({int(request) for request in requests} - {_NOTHING})
            for number in numbers:
                whole = self.parameters[number].detach().full_tensor()
                if number == wanted:
                    # Clone it, so that its count of writes starts at 0.
                    self.kept[number] = whole.clone()
        return bool(numbers)
