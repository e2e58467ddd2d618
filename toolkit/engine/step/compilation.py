"""`MODEL.COMPILE`: compiling the trained modules that a task calls."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from toolkit.engine.runtime import Runtime
from toolkit.tasks import Criterion, Task
from toolkit.utils import UserError, torch_compat
from toolkit.utils import device as devices
from toolkit.utils.tree import map_tensors


def compile_task(task: Task, runtime: Runtime) -> None:
    """Arrange for each trained module to be compiled when uncompiled code first calls it.

    A task may call its model, or a method such as `model.loss()` that calls the model's parts. In
    both cases, the outermost module that is called is compiled together with its submodules.
    """
    mode = runtime.cfg.MODEL.COMPILE_MODE
    graphs = devices.replays_graphs(runtime.device, mode)
    if graphs and runtime.cfg.SOLVER.ACCUMULATION_STEPS > 1:
        raise UserError(
            "CUDA graphs reuse the memory that SOLVER.ACCUMULATION_STEPS adds gradients up in. "
            "Set MODEL.COMPILE_MODE to default or max-autotune-no-cudagraphs."
        )
    for module in task.modules():
        if (
            module is not task
            and not isinstance(module, Criterion)
            and any(p.requires_grad for p in module.parameters())
        ):
            torch_compat.wrap_call(module, functools.partial(_compiled, mode=mode, graphs=graphs))


def _compiled(plain: Callable[..., Any], mode: str, graphs: bool) -> Callable[..., Any]:
    def enter(*args: Any, **kwargs: Any) -> Any:
        # torch.compile skips code in torch's own files, such as a bare nn.Sequential, unless that
        # code is called from a function outside torch, like this one.
        return plain(*args, **kwargs)

    @functools.cache
    def compiled() -> Callable[..., Any]:
        # torch limits how often one code object may be recompiled, so each module gets its own copy
        # of the code of `enter`.
        own = types.FunctionType(enter.__code__.replace(), globals(), closure=enter.__closure__)
        return torch.compile(own, mode=mode)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return plain(*args, **kwargs)
        outputs = compiled()(*args, **kwargs)
        # A CUDA graph's next run overwrites its outputs, which the caller may still need.
        return map_tensors(torch.clone, outputs) if graphs else outputs

    return call
