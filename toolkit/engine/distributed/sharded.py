"""Sharding a task over the ranks with FSDP2."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from toolkit.checkpoint.shards import is_sharded
from toolkit.modeling.selection import select_modules
from toolkit.solver.layer_decay import blocks_of
from toolkit.tasks import Task
from toolkit.utils import UserError, comm, torch_compat

from .placement import Forward, LossCaller, Replicated


class Sharded(Replicated):
    """Every rank builds the same task from the seed, and keeps only its part of each parameter."""

    sharded = True

    def _place(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        task, device = self.task, self.runtime.device
        self._agree()
        if scalar := next((name for name, p in task.named_parameters() if p.ndim == 0), None):
            raise UserError(
                f"DISTRIBUTED.FSDP cannot shard the scalar {scalar}. Give it shape (1,)."
            )
        for parameter in task.parameters():  # FSDP refuses channels-last weights
            parameter.data = parameter.data.contiguous()
        mesh = init_device_mesh(device.type, (comm.get_world_size(),))
        if patterns := self.runtime.cfg.DISTRIBUTED.FSDP_UNITS:
            units = select_modules(task.model, patterns, "DISTRIBUTED.FSDP_UNITS")
        else:
            units = list(blocks_of(task))
        self._root = LossCaller(task)
        for module in [*_without_shared_parameters(units, task), self._root]:
            fully_shard(module, mesh=mesh)
        task.to(device)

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


def _without_shared_parameters(units: list[nn.Module], task: Task) -> list[nn.Module]:
    """Tied weights must be gathered together, so a unit that has one is left to the root."""
    uses = collections.Counter(p for _, p in task.named_parameters(remove_duplicate=False))
    tied = {parameter for parameter, count in uses.items() if count > 1}
    return [unit for unit in units if tied.isdisjoint(unit.parameters())]
