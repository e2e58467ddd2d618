"""Training a LightningModule by its own methods. Lightning itself is never imported."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from toolkit.evaluation import Evaluator
from toolkit.utils import Batch, Metrics, Settings, UserError, comm, events, signature_of
from toolkit.utils.attributes import temporarily
from toolkit.utils.device import device_of

from .calling import is_loss
from .given import StepTask

# Lightning calls these methods, and `fit` does not.
_OTHER_EVENTS = re.compile(r"on_(?!(validation|test)_epoch_)")
_OTHER_HOOKS = """
    setup teardown prepare_data configure_model configure_sharded_model configure_callbacks backward
    optimizer_step optimizer_zero_grad lr_scheduler_step configure_gradient_clipping
    transfer_batch_to_device training_epoch_end validation_epoch_end test_epoch_end
"""


_OF_LOGGERS = r"experiment|log_|save_dir|version|name"


def lightning_base(model: nn.Module) -> type | None:
    """Return the class LightningModule, if the model is one."""
    return next((kind for kind in type(model).__mro__ if kind.__name__ == "LightningModule"), None)


class LightningTask(StepTask):
    """Runs `training_step` as the loss, and `validation_step` or `test_step` as an evaluator.

    Args:
        stages: a pattern, which is empty for training. Hooks that match it, and that `fit` does not
            call, are refused.

    Attributes:
        test_names: the names of the datasets that `test_step` scores.
    """

    model: Any
    test_names: Sequence[str] = ()
    receiver: "_Logged | None" = None

    def __init__(self, model: nn.Module, stages: str) -> None:
        super().__init__(model, lambda model, batch: self._training_loss(batch))
        self._modes = [(module, module.training) for module in model.modules()]
        hooks = [*filter(_OTHER_EVENTS.match, dir(lightning_base(model))), *_OTHER_HOOKS.split()]
        unhonoured = [name for name in hooks if re.search(stages, name) and self.defines(name)]
        if not (stages or model.automatic_optimization):
            unhonoured.append("automatic_optimization = False")
        if unhonoured:
            raise UserError(
                f"fit does not honour a LightningModule's {', '.join(unhonoured)}. Move that work "
                "into a HookBase, or write a Task, whose phases can step several optimizers."
            )

    def defines(self, name: str) -> bool:
        """Return whether the module has its own method of this name."""
        inherited = getattr(lightning_base(self.model), name, None)
        return name in vars(self.model) or getattr(type(self.model), name, None) is not inherited

    def own_loader(self, name: str) -> Any:
        return self.run(name) if self.defines(name) else None

    def attach(self, undo: ExitStack) -> None:
        """Stand in for Lightning's trainer and its log, until `undo` is closed."""
        model = self.model
        model.trainer = _Trainer(self)
        model.log = self._log
        undo.callback(setattr, model, "trainer", None)
        undo.callback(delattr, model, "log")

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Like Lightning, train each module in the mode that it came in."""
        super().train(False)
        self.training = mode
        for module, training in self._modes:
            module.training = mode and training
        return self

    def configure_optimizers(self) -> tuple[Optimizer, Settings | None]:
        """Return the module's optimizer, and its scheduler with the settings for that."""
        scheduler: Any = None
        monitor = None
        match self.model.configure_optimizers():
            case (Optimizer() as optimizer) | [Optimizer() as optimizer] | [[optimizer], []]:
                pass
            case [[optimizer], [scheduler] | (Mapping() as scheduler)]:
                pass
            case {"optimizer": optimizer, **rest} | [{"optimizer": optimizer, **rest}]:
                scheduler = rest.get("lr_scheduler")
                monitor = rest.get("monitor")
            case _:
                raise UserError(
                    "configure_optimizers must give one optimizer, and at most one scheduler. For "
                    "several, write a Task with a phase for each."
                )
        settings = scheduler if isinstance(scheduler, Mapping) else {"scheduler": scheduler}
        return optimizer, scheduler and {"interval": "epoch", "monitor": monitor, **settings}

    def run(self, name: str, *arguments: Any) -> Any:
        """Call one of the module's methods, with as many of the arguments as it takes."""
        device = device_of(self)
        if self.model.device != device:  # Lightning notices only a move of the module itself.
            self.model.to(device)
        method = getattr(self.model, name)
        try:
            return method(*arguments[: len(signature_of(method).parameters)])
        except AttributeError as error:
            if error.obj is not None or not re.match(_OF_LOGGERS, error.name or ""):
                raise
            raise UserError(
                f"{name} uses self.logger.{error.name}, but in fit self.logger is None. Use "
                "self.log, or toolkit.utils.events.log for images, histograms and text."
            ) from error

    def _training_loss(self, batch: Batch) -> Any:
        index = self.step - self.epoch * (self.timeline.steps_per_epoch or 0)
        result = self.run("training_step", batch, index)
        if result is None:
            raise UserError("training_step returned None, and fit does not skip batches.")
        return result["loss"] if isinstance(result, Mapping) else result

    def _log(self, name: str, value: Any, *_: object, **options: Any) -> None:
        if options.get("reduce_fx", "mean") not in ("mean", torch.mean):
            raise UserError(f"self.log({name!r}) has a reduce_fx, and fit reports only means.")
        if self.receiver:
            self.receiver.add(name, value, options.get("batch_size"))
        elif hasattr(value, "compute"):  # A metric of torchmetrics.
            events.log(name, value.compute())
            value.reset()
        elif name not in ("loss", "lr"):  # The trainer logs these itself.
            events.log(name, value)

    def inference(self, batch: Batch) -> Any:
        if self.defines("predict_step"):
            return self.run("predict_step", batch, 0)
        return super().inference(batch)

    def _loss_evaluator(self, name: str) -> Evaluator:
        stages = ["test", "validation"] if name in self.test_names else ["validation", "test"]
        defined = (stage for stage in stages if self.defines(f"{stage}_step"))
        return _Logged(self, next(defined, "training"))

    def best_metric(self, metrics: Sequence[str]) -> str:
        """Choose none, so that the run ends with the last weights, as it does in Lightning."""
        if self.cfg.TEST.PATIENCE:
            return super().best_metric([name for name in metrics if "loss" in name] or metrics)
        return ""


@dataclass
class _Trainer:
    """What a module may ask of `self.trainer`."""

    task: LightningTask

    def __getattr__(self, name: str) -> Any:
        timeline = self.task.timeline
        steps = timeline.max_iter
        facts: dict[str, object] = {
            "current_epoch": self.task.epoch,
            "global_step": self.task.step,
            "estimated_stepping_batches": steps,
            "max_epochs": math.ceil(steps / (timeline.steps_per_epoch or steps)),
            "num_training_batches": timeline.steps_per_epoch,
            "global_rank": comm.get_rank(),
            "world_size": comm.get_world_size(),
            "is_global_zero": comm.is_main_process(),
            "sanity_checking": False,
            "logger": None,
            "loggers": [],
            "progress_bar_callback": None,
        }
        if name not in facts:
            raise UserError(f"fit has no self.trainer.{name}. It has {', '.join(facts)}.")
        return facts[name]


@dataclass
class _Logged(Evaluator):
    """Runs an evaluation step, and reports the means of what it logs and of the loss it returns."""

    fills_gaps = True

    task: LightningTask
    stage: str

    def reset(self) -> None:
        self.values: list[tuple[str, float, int]] = []
        self.metrics: dict[str, Any] = {}
        self.sizes: list[int] = []
        self._call(f"on_{self.stage}_epoch_start")

    def _call(self, name: str, *arguments: object) -> Any:
        """Call a step or a hook of the module, if it has one, and receive what that logs."""
        with temporarily(self.task, receiver=self):
            return self.task.run(name, *arguments) if hasattr(self.task.model, name) else None

    def add(self, name: str, value: Any, size: int | None = None) -> None:
        if hasattr(value, "compute"):
            self.metrics[name] = value
        else:
            self.values.append((name, float(value), size or self.task.eval_batch_size or 1))

    def process(self, inputs: Any, outputs: Any) -> None:
        result = self._call(f"{self.stage}_step", inputs, len(self.sizes))
        loss = result.get("loss") if isinstance(result, Mapping) else result
        if is_loss(loss):
            self.add("loss", loss)
        self.sizes.append(self.task.eval_batch_size)

    def evaluate(self) -> Metrics:
        self._call(f"on_{self.stage}_epoch_end")
        logged = defaultdict(list)
        for name, value, size in comm.all_gather_items(self.values):
            logged[name].append((value, size))
        results = {name: fmean(*zip(*pairs, strict=True)) for name, pairs in logged.items()}
        for name, metric in self.metrics.items():
            results[name] = metric.compute()  # It gathers the ranks' states itself.
            metric.reset()
        return results | {"num_samples": sum(comm.all_gather(sum(self.sizes)))}
