"""`MODEL.COMPILE`: compiling whichever of a task's trained modules its code calls."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from toolkit.engine.runtime import Runtime
from toolkit.tasks import Task
from toolkit.utils import UserError, torch_compat
from toolkit.utils import device as devices
from toolkit.utils.tree import map_tensors


def compile_task(task: Task, runtime: Runtime) -> None:
    """Compile each trained module at the moment when uncompiled code first calls it.

    A task may call its model, or a method such as `model.loss()` that calls the model's parts. In
    both cases the outermost module that is called becomes a graph, with all that is inside it.
    """
    mode = runtime.cfg.MODEL.COMPILE_MODE
    graphs = devices.replays_graphs(runtime.device, mode)
    if graphs and runtime.cfg.SOLVER.ACCUMULATION_STEPS > 1:
        raise UserError(
            "CUDA graphs reuse the memory that SOLVER.ACCUMULATION_STEPS adds gradients up in. "
            "Set MODEL.COMPILE_MODE to default or max-autotune-no-cudagraphs."
        )
    for module in task.modules():
        if module is not task and any(p.requires_grad for p in module.parameters()):
            torch_compat.wrap_call(module, functools.partial(_compiled, mode=mode, graphs=graphs))


def _compiled(plain: Callable[..., Any], mode: str, graphs: bool) -> Callable[..., Any]:
    def enter(*args: Any, **kwargs: Any) -> Any:
        # torch.compile passes over torch's own files, and so over a bare nn.Sequential, unless it
        # comes to them from a function like this one.
        return plain(*args, **kwargs)

    @functools.cache
    def compiled() -> Callable[..., Any]:
        # torch limits the variants of each code object, so every module gets a copy of its own.
        own = types.FunctionType(enter.__code__.replace(), globals(), closure=enter.__closure__)
        return torch.compile(own, mode=mode)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return plain(*args, **kwargs)
        outputs = compiled()(*args, **kwargs)
        # A graph's next replay overwrites its outputs, which the caller may still be holding.
        return map_tensors(torch.clone, outputs) if graphs else outputs

    return call
