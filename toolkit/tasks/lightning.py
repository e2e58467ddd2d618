"""Training a LightningModule by its own methods. Lightning itself is never imported."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from toolkit.evaluation import Evaluator
from toolkit.utils import UserError, comm, events
from toolkit.utils.registry import signature_of

from .calling import is_loss
from .given import StepTask

# Lightning calls these methods, and `fit` does not.
_OTHER_EVENTS = r"on_(?!(validation|test)_epoch_)"
_OTHER_HOOKS = """
    setup teardown prepare_data configure_model configure_sharded_model configure_callbacks backward
    optimizer_step optimizer_zero_grad lr_scheduler_step configure_gradient_clipping
    transfer_batch_to_device training_epoch_end validation_epoch_end test_epoch_end
"""


def _base_of(model: nn.Module) -> type | None:
    return next((kind for kind in type(model).__mro__ if kind.__name__ == "LightningModule"), None)


def is_lightning(model: nn.Module) -> bool:
    return _base_of(model) is not None


def defines(module: nn.Module, name: str) -> bool:
    """Return whether a LightningModule has its own method of this name."""
    inherited = getattr(_base_of(module), name, None)
    return name in vars(module) or getattr(type(module), name, None) is not inherited


class LightningTask(StepTask):
    """Runs `training_step` as the loss, and `validation_step` or `test_step` as an evaluator.

    Args:
        stages: a pattern. Hooks and modes that match it, and that `fit` lacks, are refused.

    Attributes:
        test_names: the names of the datasets that `test_step` scores.
    """

    model: Any

    def __init__(self, model: Any, stages: str) -> None:
        super().__init__(model, lambda model, batch: self._training_loss(batch))
        self.test_names: Sequence[str] = ()
        self.receiver: _Logged | None = None
        self._modes = [(module, module.training) for module in model.modules()]
        hooks = [name for name in dir(_base_of(model)) if re.match(_OTHER_EVENTS, name)]
        unhonoured = [name for name in [*hooks, *_OTHER_HOOKS.split()] if defines(model, name)]
        if not model.automatic_optimization:
            unhonoured.append("automatic_optimization = False")
        unhonoured = [name for name in unhonoured if re.search(stages, name)]
        if unhonoured:
            raise UserError(
                f"fit does not honour a LightningModule's {', '.join(unhonoured)}. Move that work "
                "into a HookBase, or write a Task, whose phases can step several optimizers."
            )

    def own_loader(self, name: str) -> Any:
        return self.run(name) if defines(self.model, name) else None

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Stand in for Lightning's trainer and its log, for the length of the block."""
        self.model.trainer, self.model.log = _Trainer(self), self._log
        try:
            yield
        finally:
            self.model.trainer = None
            del self.model.log

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Like Lightning, train each module in the mode that it came in."""
        super().train(False)
        self.training = mode
        for module, training in self._modes:
            module.training = mode and training
        return self

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, dict[str, Any] | None]:
        """Return the module's optimizer, and its scheduler with the settings for that."""
        found = self.model.configure_optimizers()
        if isinstance(found, list | tuple) and len(found) == 1:
            found = found[0]
        match found:
            case torch.optim.Optimizer():
                found = {"optimizer": found}
            case [[optimizer], []]:
                found = {"optimizer": optimizer}
            case [[optimizer], [scheduler]] | [[optimizer], Mapping() as scheduler]:
                found = {"optimizer": optimizer, "lr_scheduler": scheduler}
        if not isinstance(found, Mapping):
            raise UserError(
                "configure_optimizers must give one optimizer, and at most one scheduler. For "
                "several, write a Task with a phase for each."
            )
        scheduler = found.get("lr_scheduler")
        if scheduler:
            settings = scheduler if isinstance(scheduler, Mapping) else {"scheduler": scheduler}
            scheduler = {"interval": "epoch", "monitor": found.get("monitor"), **settings}
        return found["optimizer"], scheduler

    def run(self, name: str, *arguments: Any) -> Any:
        """Call one of the module's methods, with as many of the arguments as it takes."""
        device = next(self.parameters(), torch.empty(0)).device
        if self.model.device != device:  # Lightning notices only a move of the module itself.
            self.model.to(device)
        method = getattr(self.model, name)
        return method(*arguments[: len(signature_of(method).parameters)])

    def _training_loss(self, batch: Any) -> Any:
        index = self.step - self.epoch * (self.timeline.steps_per_epoch or 0)
        result = self.run("training_step", batch, index)
        if result is None:
            raise UserError("training_step returned None, and fit does not skip batches.")
        return result["loss"] if isinstance(result, Mapping) else result

    def _log(self, name: str, value: Any, *_: Any, **options: Any) -> None:
        if options.get("reduce_fx", "mean") not in ("mean", torch.mean):
            raise UserError(f"self.log({name!r}) has a reduce_fx, and fit reports only means.")
        if self.receiver is not None:
            self.receiver.add(name, value, options.get("batch_size"))
        elif hasattr(value, "compute"):  # A metric of torchmetrics.
            events.log(name, value.compute())
            value.reset()
        elif name not in ("loss", "lr"):  # The trainer logs these itself.
            events.log(name, value)

    def inference(self, batch: Any) -> Any:
        if defines(self.model, "predict_step"):
            return self.run("predict_step", batch, 0)
        return super().inference(batch)

    def _loss_evaluator(self, name: str) -> Evaluator:
        stages = ["test", "validation"] if name in self.test_names else ["validation", "test"]
        defined = [stage for stage in stages if defines(self.model, f"{stage}_step")]
        return _Logged(self, next(iter(defined), "training"))

    def best_metric(self, metrics: Sequence[str]) -> str:
        """Choose none, so that the run ends with the last weights, as it does in Lightning."""
        if self.cfg.TEST.PATIENCE:
            return super().best_metric([name for name in metrics if "loss" in name] or metrics)
        return ""


@dataclasses.dataclass
class _Trainer:
    """What a module may ask of `self.trainer`."""

    task: LightningTask

    def __getattr__(self, name: str) -> Any:
        timeline = self.task.timeline
        facts = {
            "current_epoch": self.task.epoch,
            "global_step": self.task.step,
            "estimated_stepping_batches": timeline.max_iter,
            "max_epochs": -(-timeline.max_iter // (timeline.steps_per_epoch or timeline.max_iter)),
            "num_training_batches": timeline.steps_per_epoch,
            "global_rank": comm.get_rank(),
            "world_size": comm.get_world_size(),
            "is_global_zero": comm.is_main_process(),
            "sanity_checking": False,
            "logger": None,
            "progress_bar_callback": None,
        }
        if name not in facts:
            raise UserError(f"fit has no self.trainer.{name}. It has {', '.join(facts)}.")
        return facts[name]


class _Logged(Evaluator):
    """Runs an evaluation step, and reports the means of what it logs and of the loss it returns."""

    fills_gaps = True

    def __init__(self, task: LightningTask, stage: str) -> None:
        self.task, self.stage = task, stage

    def reset(self) -> None:
        self.sums: dict[str, Any] = collections.Counter()
        self.sizes: dict[str, int] = collections.Counter()
        self.metrics: dict[str, Any] = {}
        self.batches = self.samples = 0
        self._call(f"on_{self.stage}_epoch_start")

    def _call(self, name: str, *arguments: Any) -> Any:
        """Call a step or a hook of the module, if it has one, and receive what that logs."""
        self.task.receiver = self
        try:
            return self.task.run(name, *arguments) if hasattr(self.task.model, name) else None
        finally:
            self.task.receiver = None

    def add(self, name: str, value: Any, size: int | None = None) -> None:
        if hasattr(value, "compute"):
            self.metrics[name] = value
        else:
            size = size or self.task.eval_batch_size or 1
            self.sums[name] += float(value) * size
            self.sizes[name] += size

    def process(self, inputs: Any, outputs: Any) -> None:
        result = self._call(f"{self.stage}_step", inputs, self.batches)
        loss = result.get("loss") if isinstance(result, Mapping) else result
        if is_loss(loss):
            self.add("loss", loss)
        self.batches += 1
        self.samples += self.task.eval_batch_size

    def evaluate(self) -> dict[str, float]:
        self._call(f"on_{self.stage}_epoch_end")
        sums, sizes = collections.Counter[str](), collections.Counter[str]()
        for own_sums, own_sizes in comm.all_gather((self.sums, self.sizes)):
            sums.update(own_sums)
            sizes.update(own_sizes)
        results = {name: sums[name] / size for name, size in sizes.items()}
        for name, metric in self.metrics.items():
            results[name] = metric.compute()  # It gathers the ranks' states itself.
            metric.reset()
        return results | {"num_samples": sum(comm.all_gather(self.samples))}
