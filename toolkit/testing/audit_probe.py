"""The runs of `toolkit check` that look inside a step, on one process or on two."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from toolkit.config import load_config
from toolkit.data import BatchPlan, MapLoader, TrainLoader
from toolkit.engine import DefaultTrainer, HookBase, launch
from toolkit.solver.groups import BATCH_NORM
from toolkit.utils import comm, digest, seeding
from toolkit.utils.tree import map_tensors

from .compare import differences
from .probe import FACTS

GRADIENTS = "gradients.pth"


class _Drift(HookBase):
    """Notes the first parameter that differs between the ranks."""

    def after_step(self) -> None:
        own = {name: digest(value) for name, value in self.trainer.task.named_parameters()}
        first, second = comm.all_gather(own)
        if name := next((name for name in first if first[name] != second[name]), None):
            self.trainer.stop_early()
            if comm.is_main_process():
                facts = {"drifted": name, "step": self.trainer.iter}
                (self.trainer.output_dir / FACTS).write_text(json.dumps(facts))


class _Gradients(HookBase):
    """Records each phase's gradients, with random layers and batch statistics turned off.

    With `_HoldWeights` keeping the weights fixed, only the loss can then make the gradients depend
    on how a step is split. The exceptions are a loss that draws random numbers and a loader that
    gives different data, so this hook records whether either happened.
    """

    def __init__(self) -> None:
        self.found: dict[str, Any] = {"gradients": {}, "data": 0.0, "random": False}

    def before_step(self) -> None:
        trainer = self.trainer
        for module in trainer.task.modules():
            if _is_noisy(module):
                module.training = False
        self._random_state, sums = seeding.get_rng_state(), list[float]()
        map_tensors(lambda t: sums.append(t.double().abs().nansum().item()), trainer.chunks)
        self.found["data"] += sum(comm.all_gather(sum(sums)))

    def after_backward(self) -> None:
        trainer = self.trainer
        drew = any(differences(self._random_state, seeding.get_rng_state()))
        self.found["random"] |= any(comm.all_gather(drew))
        own = self.found["gradients"].setdefault((trainer.iter, trainer.phase), {})
        for name, parameter in trainer.task.named_parameters():
            if parameter.grad is not None:
                own.setdefault(name, parameter.grad.to_dense().clone())
        self._random_state = seeding.get_rng_state()


class _HoldWeights(HookBase):
    """Keeps the weights fixed, since an optimizer such as Adam would amplify rounding errors."""

    def before_step(self) -> None:
        self._weights = [(p, p.detach().clone()) for p in self.trainer.task.parameters()]
        for optimizer in self.trainer.optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = 0.0

    def after_step(self) -> None:
        for parameter, before in self._weights:
            parameter.detach().copy_(before)


def _is_noisy(module: nn.Module) -> bool:
    """Return whether `module` is a layer that uses batch statistics or drops values at random."""
    name = type(module).__name__.lower()
    by_name = any(word in name for word in ("dropout", "droppath", "stochasticdepth", "batchnorm"))
    has_rate = any(
        isinstance(value, float) and value > 0 and "dropout" in key
        for key, value in vars(module).items()
    )
    is_layer = next(module.children(), None) is None or "attention" in name
    return isinstance(module, BATCH_NORM) or (is_layer and (by_name or has_rate))


class _StepsOnly(DefaultTrainer):
    first_hooks: list[HookBase]
    last_hooks: list[HookBase]
    is_plain_loader = False

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        loader = super().build_train_loader(dataset, plan)
        self.is_plain_loader = type(loader) is MapLoader
        return loader

    def build_hooks(self) -> list[HookBase]:
        return [*self.first_hooks, *super().build_hooks(), *self.last_hooks]


def on_processes(
    config_file: str, overrides: list[Any], run: Callable[[Any], None], processes: int
) -> None:
    launch(lambda: run(load_config(config_file, overrides)), processes, start_method="fork")


def watch_for_drift(cfg: Any) -> None:
    _StepsOnly.first_hooks, _StepsOnly.last_hooks = [], [_Drift()]
    _StepsOnly(cfg).train()


def record_gradients(cfg: Any) -> None:
    recorder = _Gradients()
    _StepsOnly.first_hooks, _StepsOnly.last_hooks = [recorder], [_HoldWeights()]
    trainer = _StepsOnly(cfg)
    trainer.train()
    if comm.is_main_process():
        found = recorder.found | {"plain_loader": trainer.is_plain_loader}
        torch.save(found, Path(cfg.OUTPUT_DIR, GRADIENTS))


def gradient_gaps(first: Any, second: Any) -> Iterator[tuple[float, str]]:
    """Yield the relative difference of two records' gradients, for each step and phase."""
    for (step, phase), one in first["gradients"].items():
        other = second["gradients"].get((step, phase), {})
        gaps = {
            name: (one.get(name, 0) - other.get(name, 0)).square().sum() for name in one | other
        }
        size = max(sum(g.square().sum() for g in each.values()) for each in (one, other))
        if gaps and size:
            where = (
                f"at step {step} in the phase {phase}, most in {max(gaps, key=gaps.__getitem__)}"
            )
            yield float((sum(gaps.values()) / size) ** 0.5), where
