"""How ranks share a task: one process, replicas (DDP), or shards (FSDP2)."""

import collections
import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from toolkit.checkpoint.snapshot import is_sharded
from toolkit.config import CfgNode
from toolkit.tasks import Task
from toolkit.utils import UserError, comm, torch_compat

from .modules import select_modules

_BROADCAST_BUCKET_BYTES = 256 << 20

Forward = Callable[[Callable[[Any], Any], Any], Any]


class _Caller(nn.Module):
    """Makes any loss function the forward pass of a module, which is what the wrappers watch."""

    def __init__(self, held: nn.Module) -> None:
        super().__init__()
        self.held = held

    def forward(self, loss: Callable[[Any], Any], batch: Any) -> Any:
        return loss(batch)


class Parallel:
    """A single process, and the interface of the other two."""

    sharded = False

    def __init__(self, task: Task) -> None:
        self.task = task

    def wrap(self, parameters: Sequence[nn.Parameter]) -> Forward:
        """`forward(loss, batch)`, whose backward pass averages the gradients of `parameters`."""
        return lambda loss, batch: loss(batch)

    def accumulating(self, forward: Forward) -> contextlib.AbstractContextManager[Any]:
        """The context for each chunk but a step's last."""
        return contextlib.nullcontext()

    def sync_buffers(self) -> None:
        """Give every rank the buffers of rank 0, so that one checkpoint describes them all."""

    def whole(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which the task is an ordinary module, whose passes need no other rank."""
        return contextlib.nullcontext()


class Replicated(Parallel):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        _broadcast([*task.parameters(), *task.buffers()])
        self._wrappers: dict[frozenset[nn.Parameter], Forward] = {}
        self._holders = [module for module in task.modules() if torch_compat.buffer_table(module)]

    def wrap(self, parameters: Sequence[nn.Parameter]) -> Forward:
        key = frozenset(parameters)
        if not self._wrappers:
            _silence_ddp_advice(parameters[0].device)
        if key not in self._wrappers:
            # DDP learns that a gradient will be sparse from the module that holds its parameter.
            sparse = [m for m in self.task.modules() if getattr(m, "sparse", False) is True]
            held = [m for m in sparse if key.issuperset(m.parameters())] + [
                nn.ParameterList(parameters)
            ]
            # Looking for unused parameters also stops DDP from rebuilding its buckets after the
            # first step, which on three ranks or more changes the order of sums after a resume.
            self._wrappers[key] = DistributedDataParallel(
                _Caller(nn.ModuleList(held)), find_unused_parameters=True, init_sync=False
            )
        return self._wrappers[key]

    def accumulating(self, forward: Any) -> contextlib.AbstractContextManager[Any]:
        context: contextlib.AbstractContextManager[Any] = forward.no_sync()
        return context

    def sync_buffers(self) -> None:
        training = (module for module in self._holders if module.training)
        _broadcast([b for module in training for b in torch_compat.saved_buffers(module)])


def _silence_ddp_advice(device: torch.device) -> None:
    """DDP advises against settings that are deliberate here, and that a user cannot change."""
    warnings.filterwarnings("ignore", "Grad strides do not match")  # channels-last, one channel
    # The advice against looking for unused parameters comes from C++, once: spend it on a dummy.
    weight = nn.Parameter(torch.zeros(1, device=device))
    dummy = DistributedDataParallel(
        _Caller(nn.ParameterList([weight])), find_unused_parameters=True, init_sync=False
    )
    standard_error = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            result = dummy(torch.sum, weight)
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)
    result.backward()


def _broadcast(tensors: list[torch.Tensor]) -> None:
    if tensors:
        torch_compat.broadcast_coalesced([t.detach() for t in tensors], _BROADCAST_BUCKET_BYTES)


class Sharded(Replicated):
    """Every rank builds the same task from the seed, and keeps only its part of each parameter."""

    sharded = True

    def __init__(self, task: Task, patterns: Sequence[str], device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(task)
        if scalar := next((name for name, p in task.named_parameters() if p.ndim == 0), None):
            raise UserError(
                f"DISTRIBUTED.FSDP cannot shard the scalar {scalar}. Give it shape (1,)."
            )
        for parameter in task.parameters():  # FSDP refuses channels-last weights
            parameter.data = parameter.data.contiguous()
        mesh = init_device_mesh(device.type, (comm.get_world_size(),))
        if patterns:
            units = select_modules(task.model, patterns, "DISTRIBUTED.FSDP_UNITS")
        else:
            units = list(_blocks(task))
        self._root = _Caller(task)
        for module in [*_without_shared_parameters(units, task), self._root]:
            fully_shard(module, mesh=mesh)

    def wrap(self, parameters: Sequence[nn.Parameter]) -> Forward:
        return self._root

    def accumulating(self, forward: Any) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()  # holding whole gradients between chunks would undo FSDP

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Evaluation shards are uneven, so gathering unit by unit would hang: gather them all."""
        with contextlib.ExitStack() as undo:
            for module in self.task.modules():
                table = torch_compat.parameter_table(module)
                for name, parameter in table.items():
                    if parameter is not None and is_sharded(parameter):
                        undo.callback(table.__setitem__, name, parameter)
                        full = parameter.detach().full_tensor()
                        table[name] = nn.Parameter(full, parameter.requires_grad)
                undo.enter_context(torch_compat.without_forward_hooks(module, _is_fsdp))
            yield


def _is_fsdp(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members, with parameters, of the outermost lists of modules."""
    for child in module.children():
        in_list = isinstance(module, nn.ModuleList | nn.Sequential)
        if not in_list or isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            yield from _blocks(child)
        elif next(child.parameters(), None) is not None:
            yield child


def _without_shared_parameters(units: list[nn.Module], task: Task) -> list[nn.Module]:
    """Tied weights must be gathered together, so a unit that has one is left to the root."""
    uses = collections.Counter(p for _, p in task.named_parameters(remove_duplicate=False))
    tied = {parameter for parameter, count in uses.items() if count > 1}
    return [unit for unit in units if tied.isdisjoint(unit.parameters())]


def shard_like(value: Any, model: torch.Tensor) -> Any:
    """A whole tensor from a checkpoint, cut as `model` is if it has that shape."""
    if not (is_sharded(model) and isinstance(value, torch.Tensor) and value.shape == model.shape):
        return value
    from torch.distributed.tensor import distribute_tensor

    like: Any = model
    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a tensor, sharing its memory."""
    part: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part


def build_parallel(task: Task, cfg: CfgNode, device: torch.device) -> Parallel:
    """Move `task` to `device`, and make it agree across ranks."""
    if comm.get_world_size() == 1:
        return Parallel(task.to(device))
    if not cfg.DISTRIBUTED.FSDP:
        return Replicated(task.to(device))
    parallel = Sharded(task, cfg.DISTRIBUTED.FSDP_UNITS, device)
    task.to(device)
    return parallel
