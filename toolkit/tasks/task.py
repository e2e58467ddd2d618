"""What a run learns. The trainer knows a task only through this interface."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from toolkit.config import CfgNode, build_component
from toolkit.data import (
    DATASET_REGISTRY,
    SAMPLER_REGISTRY,
    BatchPlan,
    MapLoader,
    StreamLoader,
    TrainLoader,
    eval_batches,
)
from toolkit.data.subsets import class_names, concatenated
from toolkit.evaluation import EVALUATOR_REGISTRY
from toolkit.evaluation.metrics import collect_metrics, lower_is_better
from toolkit.solver import OptimizerSpec
from toolkit.utils import PredictionRequest, Registry, UserError, comm

from .modes import set_training_modes
from .predicting import write_classes

TASK_REGISTRY = Registry("task")
"""Subclasses of `Task`."""

Results = dict[str, dict[str, float]]
Loss = torch.Tensor | Mapping[str, torch.Tensor]

# Notes on the errors of an evaluation that neither more samples nor better weights would cure.
BATCH_FAILURE = "failed on an evaluation batch. Check that it suits the data and the model."
BUILD_FAILURE = "The evaluators could not be built."

_OFFERED_FACTS = ("num_classes", "in_channels", "image_size")


@dataclasses.dataclass(frozen=True)
class Phase:
    """One loss, with the optimizers that it steps. A step runs a task's phases in order.

    Attributes:
        loss: takes a batch and returns its mean loss, or a dict of named terms to be summed. If the
            dict has an entry `loss` or `total`, that one is trained and the others are logged.
        optimizers: names from `Task.optimizer_specs`. Only their parameters get gradients, which
            still flow through the other modules.
        every: run on the steps whose number, counted from 1, is a multiple of this.
        count: the denominator of a batch's mean, such as its valid pixels or tokens, if that is
            not the loader's count. It keeps accumulation and DDP exact. For terms with different
            denominators, it returns a dict of them by name. A term left out is a mean over samples.
        splittable: False for a loss that compares a batch's samples with each other, so that
            accumulation would change it. That is then refused.
        reduction: `sum` for a loss that adds its samples' losses up.
    """

    name: str
    loss: Callable[[Any], Loss]
    optimizers: Sequence[str] = ("model",)
    every: int = 1
    count: Callable[[Any], Any] | None = None
    splittable: bool = True
    reduction: Literal["mean", "sum"] = "mean"


class Task(nn.Module):
    """Owns the modules, and says how they are trained and evaluated.

    A subclass sets `self.model` in `__init__` and writes `loss`; all else has a default. The
    parameters after `cfg` and `info` come from `TASK.ARGS`. `__init__` must not need the data,
    so that a checkpoint alone can rebuild the task, nor communicate, since rank 0 runs it first.
    Every submodule, buffer and `get_extra_state` is saved, as rank 0 has it. `model` is also what
    `MODEL.WEIGHTS` and EMA act on.

    Attributes:
        info: what `describe` found.
        step: the current step, from 0.
        rows: while a loss runs, the positions of its chunk's samples in the step's whole batch.
        needs_data: False for a task that trains without `DATASETS.TRAIN`.
        sample_noun: what the terminal calls the samples when it shows their rate.
        given_evaluators: those given to `fit`. They replace `TEST.EVALUATORS`.
    """

    model: nn.Module
    needs_data = True
    sample_noun = "images"
    given_evaluators: Sequence[Any] = ()

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__()
        self.cfg = cfg
        self.info = dict(info)
        self.step = 0
        self.rows = range(0)
        self._evaluators: list[Any] = []

    def build(self, registry: Registry, spec: Any, key: str = "", /, **offered: Any) -> Any:
        """Build a component, offering `cfg`, `num_classes`, `in_channels` and `image_size`."""
        facts = {
            name: self.info[name] for name in _OFFERED_FACTS if self.info.get(name) is not None
        }
        if "image_size" in facts:
            facts["image_size"] = tuple(facts["image_size"])
        key = key or registry.kind.upper()
        return build_component(registry, spec, key, **{"cfg": self.cfg, **facts, **offered})

    # Data

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> Any:
        """One entry of `DATASETS.*`. Rank 0 runs this first, so it must not communicate."""
        return build_component(DATASET_REGISTRY, spec, key, cfg=cfg)

    @classmethod
    def build_train_dataset(cls, cfg: CfgNode) -> Any:
        """All of `DATASETS.TRAIN` as one dataset, or None if there is none."""
        parts = [cls.build_dataset(cfg, spec, "DATASETS.TRAIN") for spec in cfg.DATASETS.TRAIN]
        if len(parts) > 1 and any(isinstance(part, IterableDataset) for part in parts):
            raise UserError("DATASETS.TRAIN can hold only one stream. Mix streams in your dataset.")
        if len(parts) < 2:
            return next(iter(parts), None)
        return concatenated(parts) if cfg.RULES > 1 else ConcatDataset(parts)

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> dict[str, Any]:
        """Plain facts about the training data, which `__init__` gets and checkpoints keep."""
        first = dataset.datasets[0] if isinstance(dataset, ConcatDataset) else dataset
        info = {name: getattr(first, name) for name in _OFFERED_FACTS if hasattr(first, name)}
        if classes := class_names(dataset) or class_names(first):
            info |= {"classes": classes, "num_classes": len(classes)}
        return info

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        """The datasets of the split `VAL` or `TEST`, by the names that results use."""
        datasets: dict[str, Any] = {}
        for spec in self.cfg.DATASETS[split]:
            name = stem = re.sub(r"\.[ct]sv$", "", Path(spec.NAME).name, flags=re.IGNORECASE)
            while name in datasets:
                name = f"{stem}_{len(datasets) + 1}" if name == stem else f"{name}_"
            datasets[name] = self.build_eval_dataset(spec, f"DATASETS.{split}")
        return datasets

    def build_eval_dataset(self, spec: CfgNode, key: str) -> Any:
        """One entry of `DATASETS.VAL` or `TEST`. Unlike `build_dataset`, it can consult `info`."""
        return self.build_dataset(self.cfg, spec, key)

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        if dataset is None:
            return TrainLoader(plan)
        sampler = self.build_sampler(dataset)
        if isinstance(dataset, IterableDataset):
            return StreamLoader(dataset, plan)
        return MapLoader(dataset, plan, sampler)

    def build_sampler(self, dataset: Dataset[Any]) -> Any:
        """The configured sampler, or None for a stream, which keeps its own order."""
        spec = self.cfg.DATALOADER.SAMPLER
        if isinstance(dataset, IterableDataset):
            if spec.NAME.lower() not in ("shuffle", "sequential"):
                raise UserError("DATALOADER.SAMPLER cannot order a stream. Remove it.")
            return None
        return self.build(SAMPLER_REGISTRY, spec, "DATALOADER.SAMPLER", dataset=dataset)

    def build_eval_loader(self, dataset: Any, plan: BatchPlan) -> Iterable[Any]:
        """This rank's batches of `dataset`, on the device."""
        return eval_batches(dataset, plan)

    # Training

    def adapt_checkpoint(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """What a new run loads of `MODEL.WEIGHTS`, given all that the file holds.

        Override it to fit weights to this task, as by replacing a head for other classes.
        """
        return state

    def loss(self, batch: Any) -> Loss:
        """The mean loss of a batch, or a dict of named terms to be summed."""
        raise NotImplementedError(f"{type(self).__name__} must define loss() or phases()")

    def phases(self) -> list[Phase]:
        return [Phase("train", self.loss)]

    def optimizer_specs(self) -> dict[str, OptimizerSpec]:
        """The optimizers, by name. By default one, `model`, trains every module of the task."""
        others = [child for child in self.children() if child is not self.model]
        trained = any(p.requires_grad for child in others for p in child.parameters())
        direct = any(p.requires_grad for p in self.parameters(recurse=False))
        return {"model": OptimizerSpec(self if trained or direct else self.model)}

    def hooks(self) -> list[Any]:
        """Hooks that the task always needs. They run before those of `HOOKS`."""
        return []

    def train(self, mode: bool = True) -> Self:
        """Like a module's, but it keeps the modes that were chosen when the task was built.

        Other frozen BatchNorms and helpers (a teacher) stay in eval mode. See `modes.chosen_modes`.
        """
        super().train(mode)
        if mode:
            set_training_modes(self, self.info.get("modes", {}))
        return self

    def input_images(self, batch: Any) -> torch.Tensor | None:
        """A batch's inputs as N×C×H×W in [0, 1], for `TENSORBOARD.IMAGES`."""
        return None

    def draw_batch(self, batch: Any) -> Sequence[torch.Tensor] | None:
        """For `toolkit preview`: a C×H×W picture of each sample, with its targets drawn on it.

        The pictures may differ in size. With None, the preview shows `input_images` and classes.
        """
        return None

    def example_inputs(self) -> tuple[Any, ...] | None:
        """Arguments for `model` with a batch of one, to count its MACs."""
        return None

    # Evaluation

    def inference(self, batch: Any) -> Any:
        """The outputs that evaluators get for a batch."""
        raise NotImplementedError(f"{type(self).__name__} must define inference() or evaluate()")

    def default_evaluators(self) -> list[Any]:
        """The evaluators to use when `TEST.EVALUATORS` is empty: components, or instances."""
        return []

    def has_evaluation(self, datasets: Mapping[str, Any]) -> bool:
        """Whether there is anything to evaluate. Override it to evaluate without a dataset."""
        return bool(datasets)

    def evaluate(
        self, datasets: Mapping[str, Any], plan: BatchPlan, output_dir: Path | None = None
    ) -> Results:
        """Metrics by dataset name. Rank 0's result counts.

        Every rank calls it, in eval mode, without gradients, with averaged weights if EMA is on,
        and with random numbers of its own. `output_dir` is None in periodic validation; in the
        final evaluation it is a folder for reports. Wrap a long loop in `comm.interruptible`.
        """
        results: Results = {}
        for name, dataset in datasets.items():
            evaluators = self.build_evaluators(name, dataset, output_dir)
            for evaluator in evaluators:
                evaluator.reset()
            for batch in comm.interruptible(self.build_eval_loader(dataset, plan)):
                self._process(batch, evaluators)
            results[name] = collect_metrics(evaluators)
        return results

    def _process(self, batch: Any, evaluators: Sequence[Any]) -> None:
        culprit = f"{type(self).__name__}.inference"
        try:
            outputs = self.inference(batch)
            for evaluator in evaluators:
                culprit = type(evaluator).__name__
                evaluator.process(batch, outputs)
        except Exception as error:
            error.add_note(f"{culprit} {BATCH_FAILURE}")
            raise

    def build_evaluators(self, name: str, dataset: Any, output_dir: Path | None) -> list[Any]:
        offered = {
            "dataset": dataset,
            "dataset_name": name,
            "output_dir": output_dir and output_dir / name,
            "classes": self.info.get("classes"),
        }
        specs = self.given_evaluators or self.cfg.TEST.EVALUATORS or self.default_evaluators()
        try:
            self._evaluators = [
                spec
                if hasattr(spec, "process")
                else self.build(EVALUATOR_REGISTRY, spec, "TEST.EVALUATORS", **offered)
                for spec in specs
            ]
        except Exception as error:
            error.add_note(BUILD_FAILURE)
            raise
        return self._evaluators

    def best_metric(self, metrics: Sequence[str]) -> str:
        """Which of the first dataset's metrics picks the best weights, unless the config says."""
        chosen = (getattr(evaluator, "best_metric", "") for evaluator in self._evaluators[:1])
        return next((name for name in chosen if name in metrics), metrics[0])

    def lower_is_better(self, metric: str) -> bool:
        if self.cfg.RULES == 1:
            lists = (getattr(evaluator, "lower_is_better", ()) for evaluator in self._evaluators)
            return metric == "loss" or any(metric in names for names in lists)
        return bool(lower_is_better(metric, self._evaluators))

    def knows_direction(self, metric: str) -> bool:
        """Whether `lower_is_better` is more than a guess for this metric."""
        overridden = type(self).lower_is_better is not Task.lower_is_better
        return overridden or lower_is_better(metric, self._evaluators) is not None

    # Prediction

    def write_predictions(self, request: PredictionRequest) -> None:
        """Do what `toolkit predict` asks. It is called in eval mode, without gradients.

        By default it classifies images, if the task has `preprocess(image)`, a `predict(batch)`
        that gives probabilities, and `classes` in its `info`.
        """
        write_classes(self, request)
