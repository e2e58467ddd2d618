"""Sharding a task over the ranks with FSDP2."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from toolkit.checkpoint.shards import local, own_rows
from toolkit.config import CfgNode
from toolkit.modeling.selection import select_modules
from toolkit.solver.groups import blocks_of
from toolkit.tasks import Task
from toolkit.utils import UserError, comm, logger, torch_compat

from .on_demand import parameters_on_demand
from .placement import LossCaller, Replicated, substitute
from .replay import computed, record_of, stored_source

_LARGE_UNIT_BYTES = 256 << 20
_CAST_BY_AUTOCAST = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)


def is_sharding(cfg: CfgNode) -> bool:
    """Return whether this job shards its task. A single process never does."""
    return cfg.DISTRIBUTED.FSDP and comm.get_world_size() > 1


class Sharded(Replicated):
    """The placement for FSDP, in which each rank keeps only its own rows of each parameter.

    Parameters that `build_on_meta` deferred get their values when the task is placed.
    """

    sharded = True

    def _place(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        task = self.task
        device = self.runtime.device
        for name, parameter in task.named_parameters():
            if parameter.ndim == 0:
                raise UserError(
                    f"DISTRIBUTED.FSDP cannot shard the scalar {name}. Give it shape (1,)."
                )
        deferred = _deferred_on_all_ranks(task)
        self._agree()
        mesh = init_device_mesh(device.type, (comm.get_world_size(),))
        self._evaluation_group = dist.new_group(backend="gloo", timeout=comm.LONG_TIMEOUT)
        self._root = LossCaller(task)
        policy = MixedPrecisionPolicy()
        if self.runtime.amp_dtype is torch.bfloat16:
            # Autocast would round most weights anyway, and would keep its copies of all of them
            # until the backward pass. The shards and the sums of the gradients stay in float32.
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
            for module in task.modules():
                _widen_when_called(module, device)
        for module in [*_units(task, self.runtime.cfg.DISTRIBUTED.FSDP_UNITS), self._root]:
            _prepare_parameters(module)
            fully_shard(module, mesh=mesh, mp_policy=policy)
        task.to(device)
        _fill(task, deferred)

    def wrap(self, parameters: Sequence[Tensor]) -> LossCaller:
        return self._root

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Gather parameters one at a time, as they are used. All ranks must enter this context."""
        timeout = self.runtime.cfg.DISTRIBUTED.TIMEOUT
        with ExitStack() as undo:
            for module in self.task.modules():
                undo.enter_context(torch_compat.without_forward_hooks(module, _is_fsdp))
            undo.enter_context(parameters_on_demand(self.task, self._evaluation_group, timeout))
            yield


def _widen_when_called(module: nn.Module, device: torch.device) -> None:
    """Give a module its gathered parameters in float32 again, unless autocast would narrow them.

    Norms, embeddings and layers outside autocast then compute in the same types as without FSDP.
    """
    table = torch_compat.parameter_table(module)
    names = [name for name, p in table.items() if p is not None and p.dtype is torch.float32]
    gathered: dict[str, Tensor] = {}

    def widen(*_: object) -> None:
        if not (isinstance(module, _CAST_BY_AUTOCAST) and torch.is_autocast_enabled(device.type)):
            gathered.update({n: table[n] for n in names if table[n].dtype is torch.bfloat16})
            table.update({name: parameter.float() for name, parameter in gathered.items()})

    def restore(*_: object) -> None:
        table.update(gathered)
        gathered.clear()

    if names:
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(restore, always_call=True)


def _deferred_on_all_ranks(task: Task) -> dict[str, nn.Parameter]:
    """Return the parameters that are deferred on every rank, and compute all other deferred ones.

    The ranks can differ, because rank 0 may have filled a cache from which the others loaded.
    """
    own = {name: p for name, p in task.named_parameters() if record_of(p)}
    common = set.intersection(*comm.all_gather(set(own)))
    _replace(task, {p: computed(p) for name, p in own.items() if name not in common})
    return {name: own[name] for name in own if name in common}


def _prepare_parameters(unit: nn.Module) -> None:
    """Allocate memory for deferred parameters. It costs nothing until it is written to."""
    deferred = filter(record_of, unit.parameters())
    _replace(unit, {p: torch.empty(p.shape, dtype=p.dtype) for p in deferred})
    for parameter in unit.parameters():
        if not parameter.is_contiguous():  # FSDP refuses channels-last weights.
            parameter.data = parameter.data.contiguous()


def _replace(module: nn.Module, values: dict[nn.Parameter, Tensor]) -> None:
    substitute(module, {old: nn.Parameter(new, old.requires_grad) for old, new in values.items()})


@torch.no_grad()
def _fill(task: Task, deferred: dict[str, nn.Parameter]) -> None:
    """Give each shard its values.

    Each rank reads its own rows of a weight that is on disk. Rank 0 computes every other weight and
    sends each rank its rows.
    """
    from torch.distributed.tensor import distribute_tensor

    missing = comm.all_gather_items(n for n in deferred if stored_source(deferred[n]) is None)
    for name, parameter in deferred.items():
        shard: Any = task.get_parameter(name)
        source = stored_source(parameter)
        if source is not None and name not in missing:
            local(shard).copy_(source.read(own_rows(shard)))
            continue
        is_main = comm.is_main_process()
        whole = computed(parameter) if is_main else torch.empty(shard.shape, dtype=shard.dtype)
        shard.copy_(distribute_tensor(whole.contiguous(), shard.device_mesh, shard.placements))


def _units(task: Task, patterns: list[str]) -> list[nn.Module]:
    """Return the modules whose parameters are gathered together. The root unit has the others."""
    units = list(blocks_of(task))
    if patterns:
        units = select_modules(task.model, patterns, "DISTRIBUTED.FSDP_UNITS")
    # Tied weights must be gathered together, so the root unit does that.
    uses = Counter(p for _, p in task.named_parameters(remove_duplicate=False))
    units = [unit for unit in units if all(uses[p] == 1 for p in unit.parameters())]
    total = sum(parameter.nbytes for parameter in uses)
    rest = total - sum(parameter.nbytes for parameter in nn.ModuleList(units).parameters())
    if rest > max(total // 2, _LARGE_UNIT_BYTES):
        logger.warning(
            "%d of the model's %d MiB are in no unit, so each rank gathers those together for "
            "every step. Name the model's blocks in DISTRIBUTED.FSDP_UNITS.",
            rest >> 20,
            total >> 20,
        )
    return units


def _is_fsdp(hook: object) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")
