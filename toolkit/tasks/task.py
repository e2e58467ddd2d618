"""`Task`: the interface that tells the trainer what to train and how to evaluate it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from toolkit.config import CfgNode, Timeline, build_component, get_cfg
from toolkit.config.components import bind, parameters
from toolkit.data import (
    DATASET_REGISTRY,
    SAMPLER_REGISTRY,
    BatchPlan,
    DatasetLike,
    Datasets,
    MapLoader,
    StreamLoader,
    TrainLoader,
    align,
    index_of,
    join,
)
from toolkit.data.run_data import RunData
from toolkit.data.stream import eval_chunks
from toolkit.evaluation import EVALUATOR_REGISTRY, Evaluator, EvaluatorSpecs
from toolkit.evaluation.batches import Inferred
from toolkit.evaluation.evaluator import collect_metrics, lower_is_better
from toolkit.solver import OptimizerSpec
from toolkit.utils import (
    Batch,
    Info,
    PredictionRequest,
    Registry,
    Results,
    State,
    UserError,
    comm,
    file_io,
    map_tensors,
    tensors_in,
)

from .criterion import Loss, as_means
from .denominators import SUM
from .mean_loss import MeanLoss
from .modes import set_training_modes
from .predicting import write_classes
from .shortcut import Shortcut

TASK_REGISTRY = Registry("task")
"""The subclasses of `Task` that the config key `TASK` can name."""


# Notes that are added to evaluation errors. They tell the trial evaluation before training that
# more samples or better weights would not fix the error.
BATCH_FAILURE = "failed on an evaluation batch. Check that it suits the data and the model."
BUILD_FAILURE = "The evaluators could not be built."

_OFFERED_FACTS = ("num_classes", "in_channels", "image_size")


@dataclass(frozen=True)
class Phase:
    """One loss, and the optimizers that it updates. Each step runs a task's phases in order.

    Most tasks have one phase. A GAN has two: one for the discriminator and one for the generator.

    Attributes:
        name: a name that is unique in the task. With several phases, the loss is logged as
            `loss/NAME`.
        loss: a function that takes a batch and returns its mean loss, as a tensor with one value,
            or a dict of such terms, which are summed. If the dict has an entry `loss`, `total`,
            `total_loss` or `loss_total`, only that entry is trained and the others are logged.
        optimizers: names from `Task.optimizer_specs`. Only the parameters of these optimizers get
            gradients, although gradients still flow through the other modules.
        every: the phase runs on the steps whose number, counted from 1, is a multiple of this.
        count: a function that takes a batch and returns the denominator of the loss's mean, such as
            the number of valid pixels or tokens. Give one if the denominator is not the loader's
            count of samples, so that accumulation and DDP weight the chunks correctly. If the terms
            have different denominators, return a dict of them by term name; a term that the dict
            leaves out is taken as a mean over samples.
        splittable: set it to False if the loss compares the samples of a batch with each other.
            Gradient accumulation would change such a loss, and is then refused.
        reduction: `"sum"` if the loss adds up the losses of its samples, instead of averaging them.
    """

    name: str
    loss: Callable[[Batch], Loss]
    optimizers: Sequence[str] = ("model",)
    every: int = 1
    count: Callable[[Batch], object] | None = None
    splittable: bool = True
    reduction: Literal["mean", "sum"] = "mean"


class _Epoch:
    """`Task.epoch`. Unlike a property, it gives way to a subclass's own attribute of that name."""

    def __get__(self, task: "Task | None", kind: type) -> int:
        if task is None or not task.timeline.steps_per_epoch:
            return 0
        return task.step // task.timeline.steps_per_epoch


class Task(nn.Module):
    """Owns the modules of a run, and defines how they are trained and evaluated.

    A subclass sets `self.model` in `__init__` and defines `loss`, which also gives a validation
    loss. For other metrics it defines `inference`. Everything else has a default. The trainer calls
    the methods in this order:

        build_train_dataset(cfg)        # a class method; calls build_dataset for each entry
        describe(cfg, dataset)          # a class method; returns info
        __init__(cfg, info, ...)        # further arguments come from TASK.ARGS
        build_train_loader(dataset, plan)
        optimizer_specs(), phases()
        build_eval_datasets(split)      # for "TEST", then for "VAL"
        hooks()
        loss(batch)                     # for each chunk of each step
        evaluate(datasets, plan)        # passes inference(batch) to the evaluators

    `__init__` must not need the data, because the task is also rebuilt from a checkpoint alone. It
    must not communicate with other ranks, because rank 0 runs it before they do.

    Checkpoints hold rank 0's copy of every submodule, buffer and `get_extra_state`.

    Args:
        cfg: the run's config. A task that is passed to `fit` may leave both arguments out.
        info: what `describe` returned, or the copy of it in a checkpoint.

    Attributes:
        model: the main module. `MODEL.WEIGHTS` is loaded into it, and EMA averages it.
        cfg: the run's config.
        info: facts about the training data, such as `classes`. Checkpoints keep them.
        step: the current step, counted from 0.
        epoch: the current epoch, counted from 0. It stays 0 on a stream.
        timeline: the run's length, as `max_iter` steps and `steps_per_epoch`. It is set after
            `__init__`, before the first step.
        rows: while a loss runs, the positions of the chunk's samples in the step's whole batch.
        offers_channels_last: whether the first item of a batch holds images, which the model may be
            given in the channels-last layout.
        channels_last: whether it is. The first step decides that, and checkpoints keep it.
        needs_data: set it to False in a task that trains without `DATASETS.TRAIN`.
        evaluates_published_models: set it to True to let `--eval-only` run without stored weights.
            `__init__` then gets an empty `info`, and must refuse a model that is not trained.
        sample_noun: the word for the samples in the terminal's rate, as in `samples/s`.
        given_evaluators: the evaluators that were passed to `fit`. They replace `TEST.EVALUATORS`.
        reports_loss: whether the mean `loss` is reported even if there are evaluators.
        eval_batch_size: the number of samples in the current evaluation batch.
    """

    model: nn.Module
    needs_data = True
    offers_channels_last = False
    sample_noun = "samples"
    epoch = _Epoch()
    training_only: Sequence[str] = ()
    evaluates_with_training_modules = False
    evaluates_published_models = False
    given_evaluators: Sequence[object] = ()
    reports_loss = False
    eval_batch_size = 0

    def __init__(self, cfg: CfgNode | None = None, info: Info | None = None) -> None:
        super().__init__()
        self.cfg = get_cfg() if cfg is None else cfg
        self.has_own_config = cfg is not None
        self.info = dict(info or {})
        self.timeline = Timeline(max_iter=0)
        self.channels_last = (
            self.info.get("channels_last", False) and self.cfg.MODEL.CHANNELS_LAST is not False
        )
        self.step = 0
        self.rows = range(0)
        self._evaluators: list[Evaluator] = []
        self._mean_loss: Evaluator | None = None

    def build(self, registry: Registry, spec: Any, key: str = "", /, **offered: Any) -> Any:
        """Build a registered component, as in `self.build(MODEL_REGISTRY, cfg.MODEL)`.

        The component gets `cfg`, and `num_classes`, `in_channels`, `image_size` and `class_counts`
        from `info`, if its signature names them and its `ARGS` do not set them.

        Args:
            registry: the registry in which to look up the name.
            spec: a name, or a mapping with `NAME` and optionally `ARGS`.
            key: the config key of `spec`, for error messages.
            **offered: more values to pass in the same way. They take priority over those from
                `info`.

        Raises:
            UserError: if the name is unknown, or the arguments do not fit the component.
        """
        facts = {
            name: self.info[name]
            for name in (*_OFFERED_FACTS, "class_counts")
            if self.info.get(name) is not None
        }
        if "image_size" in facts:
            facts["image_size"] = tuple(facts["image_size"])
        facts["cfg"] = self.cfg
        return build_component(registry, spec, key or registry.kind.upper(), **facts | offered)

    # Data

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> DatasetLike:
        """Build the dataset for one entry of `DATASETS.TRAIN`, `VAL` or `TEST`.

        Rank 0 runs this method before the other ranks, so it may download files, but must not
        communicate with them.

        Args:
            cfg: the run's config.
            spec: the entry, with its `NAME` and `ARGS`.
            key: the config key of the entry, for error messages.
        """
        return build_component(DATASET_REGISTRY, spec, key, cfg=cfg)

    @classmethod
    def build_train_dataset(cls, cfg: CfgNode) -> DatasetLike | None:
        """Return all of `DATASETS.TRAIN` as one dataset, or None if that list is empty.

        The trainer then holds out `DATASETS.VAL_FRACTION` or a fold of it.
        """
        parts = [cls.build_dataset(cfg, spec, "DATASETS.TRAIN") for spec in cfg.DATASETS.TRAIN]
        return cls.join_datasets(parts) if len(parts) > 1 else next(iter(parts), None)

    @classmethod
    def join_datasets(cls, parts: list[DatasetLike]) -> DatasetLike:
        """Join two or more training datasets. The default matches their classes by name."""
        return join(parts)

    @classmethod
    def split_strata(cls, dataset: DatasetLike) -> np.ndarray | None:
        """Return a label for each sample that a split is to balance, or None for its class."""
        return None

    @cached_property
    def splits(self) -> RunData:
        """The data that the run trains on, `splits.train`, and its `splits.held_out`.

        Use them if evaluation needs the training data. Under `--eval-only` they are built on first
        use, so every rank must ask at the same time.
        """
        return RunData(self.cfg, type(self), self.build_train_dataset)

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: DatasetLike) -> Info:
        """Collect the facts about the training data that `__init__` gets as `info`.

        Args:
            cfg: the run's config.
            dataset: the training dataset, or None if there is none.

        Returns:
            Plain values that a checkpoint can store. By default they are `classes`, `num_classes`,
                `in_channels` and `image_size`, as far as the dataset has them.
        """
        index = index_of(dataset)
        info = {name: index.fact(name) for name in _OFFERED_FACTS if index.fact(name) is not None}
        if index.classes:
            info.update(classes=index.classes, num_classes=len(index.classes))
        return info

    def build_eval_datasets(self, split: str) -> Datasets:
        """Build the datasets of one split.

        Args:
            split: `"VAL"` or `"TEST"`.

        Returns:
            The datasets, by the names under which their results are reported. A name is the entry's
                `NAME` without its folder or a CSV or TSV suffix, and is made unique. For a reader
                such as `voc_folder`, it is the name of the path that is read, with its `split`.
        """
        datasets: Datasets = {}
        for spec in self.cfg.DATASETS[split]:
            name = stem = _name_of_data(spec)
            while name in datasets:
                name = f"{stem}_{len(datasets) + 1}" if name == stem else f"{name}_"
            dataset = self.build_eval_dataset(spec, f"DATASETS.{split}")
            datasets[name] = self.checked(dataset, f"DATASETS.{split}: {name}")
        return datasets

    def checked(self, dataset: DatasetLike, key: str) -> DatasetLike:
        """Return a dataset with its classes numbered as in `info["classes"]`.

        A dataset that has none of those classes, as in re-identification, is left as it is.

        Args:
            dataset: a dataset to score.
            key: the dataset's name in error messages.

        Raises:
            UserError: if the dataset has some classes that the task knows, and others too, unless
                its evaluators allow that.
        """
        is_unrelated = set(index_of(dataset).classes).isdisjoint(self.info.get("classes", ()))
        return dataset if is_unrelated else self._aligned(dataset, key)

    def _aligned(self, dataset: DatasetLike, key: str) -> DatasetLike:
        return align(dataset, self.info.get("classes", ()), key, self._allows_new_classes())

    def build_eval_dataset(self, spec: CfgNode, key: str) -> DatasetLike:
        """Build the dataset for one entry of `DATASETS.VAL` or `TEST`.

        The default calls `build_dataset`. Override this method if the dataset depends on
        `self.info`, which that class method cannot read. `spec` and `key` are as for that method.
        """
        return self.build_dataset(self.cfg, spec, key)

    def build_train_loader(self, dataset: DatasetLike, plan: BatchPlan) -> TrainLoader:
        """Return the loader of the training steps.

        Args:
            dataset: a map-style dataset, an `IterableDataset`, or None. With None, each batch is
                just an int, its number of samples.
            plan: the batch size, and this rank's share of each batch.
        """
        if dataset is None:
            return TrainLoader(plan)
        sampler = self.build_sampler(dataset)
        if isinstance(dataset, IterableDataset):
            return StreamLoader(dataset, plan)
        return MapLoader(dataset, plan, sampler)

    def build_sampler(self, dataset: DatasetLike) -> Any:
        """Return the sampler that `DATALOADER.SAMPLER` names, or None for a stream.

        Raises:
            UserError: if `dataset` is a stream, which sets its own order, and the sampler is
                neither `shuffle` nor `sequential`.
        """
        spec = self.cfg.DATALOADER.SAMPLER
        if isinstance(dataset, IterableDataset):
            if spec.NAME.lower() not in ("shuffle", "sequential"):
                raise UserError("DATALOADER.SAMPLER cannot order a stream. Remove it.")
            return None
        return self.build(SAMPLER_REGISTRY, spec, "DATALOADER.SAMPLER", dataset=dataset)

    def build_eval_loader(self, dataset: DatasetLike, plan: BatchPlan) -> Iterable[Batch]:
        """Return an iterable over this rank's batches of `dataset`, on the device.

        Args:
            dataset: a validation or test dataset.
            plan: the evaluation batch size, the device, the workers and this process's rank.
        """
        for batch, size in eval_chunks(dataset, plan):
            vars(self)["eval_batch_size"] = size  # A module's own __setattr__ is slow.
            yield batch

    # Training

    def adapt_checkpoint(self, state: State) -> State:
        """Change the contents of `MODEL.WEIGHTS` before a new run loads them into `model`.

        Override this method to fit the weights to the task, for example to replace a head that was
        trained on other classes. The default changes nothing.

        Args:
            state: everything that the file holds, not only the model's state dict.

        Returns:
            The contents to load, in the same form.
        """
        return state

    def build_training_modules(self) -> None:
        """Add the modules that only training needs, such as a teacher.

        It is called once the model has its starting weights, on resume too. Checkpoints leave out
        the frozen parameters of these modules, whose names the engine lists in `training_only`.
        Prediction and export do not call this method. Neither does `--eval-only`, unless the class
        sets `evaluates_with_training_modules = True`.
        """

    def loss(self, batch: Batch) -> Loss:
        """Compute the training loss. A subclass must define this method, or else `phases`.

        Args:
            batch: one chunk of the step's batch, on the device. Autocast is on if AMP is enabled.

        Returns:
            The mean loss, as a tensor with one value, or a dict of such terms, which are summed and
                logged by name. See `Phase` for a dict that holds its own total.
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss() or phases()")

    def phases(self) -> list[Phase]:
        """Return the phases of a step, in order. The default is one phase that trains `loss`."""
        return [Phase("train", self.loss)]

    def optimizer_specs(self) -> dict[str, OptimizerSpec]:
        """Return what each optimizer trains, by the names that `Phase.optimizers` uses.

        By default there is one optimizer, `model`, for all trainable parameters of the task.
        """
        others = list(self.parameters(recurse=False))
        for child in self.children():
            if child is not self.model:
                others += child.parameters()
        return {
            "model": OptimizerSpec(self if any(p.requires_grad for p in others) else self.model)
        }

    def laid_out(self, inputs: Any) -> Any:
        """Return `inputs` with its images (N, C, H, W) in the layout that `channels_last` names."""
        layout = torch.channels_last if self.channels_last else torch.contiguous_format

        def convert(tensor: Tensor) -> Tensor:
            if tensor.ndim != 4:
                return tensor
            # An image of one channel is contiguous in both layouts, so only `to` sets its strides.
            return tensor.contiguous(memory_format=layout).to(memory_format=layout)

        return map_tensors(convert, inputs)

    def offer_channels_last(self, network: nn.Module) -> None:
        """Give the first convolution of `network` its input in the layout of `channels_last`.

        Call this in `__init__` for a network whose images are not the first item of a batch.
        """
        convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
        if convolutions:
            self.offers_channels_last = self.cfg.MODEL.CHANNELS_LAST is not False
            convolutions[0].register_forward_pre_hook(lambda _, inputs: self.laid_out(inputs))

    def shortcuts(self) -> list[Shortcut]:
        """Return this task's own faster ways to compute its losses, for the first step to check."""
        return []

    def hooks(self) -> list[Any]:
        """Return the hooks that this task always needs. They run before those of `HOOKS`."""
        return []

    def train(self, mode: bool = True) -> Self:
        """Set training or eval mode, but keep the modes that were chosen when the task was built.

        A frozen module or a single layer that `__init__` put in eval mode stays in eval mode.
        Frozen BatchNorm layers, and frozen modules beside `model` such as a teacher, always run in
        eval mode. The exception is a frozen copy of trained weights, such as a momentum encoder,
        that `__init__` left in training mode.
        """
        super().train(mode)
        if mode:
            set_training_modes(self, self.info.get("modes", {}))
        return self

    def input_images(self, batch: Batch) -> Tensor | None:
        """Return a batch's inputs as N×C×H×W in [0, 1] for `TENSORBOARD.IMAGES`, or None."""
        return None

    def draw_batch(self, batch: Batch) -> Sequence[Tensor] | Sequence[str] | None:
        """Return a C×H×W picture of each sample with its targets drawn on, for `toolkit preview`.

        The pictures may differ in size. A task without images may return a text for each sample. If
        the result is None, as by default, the preview shows `input_images` and the classes.
        """
        return None

    def example_inputs(self) -> tuple[object, ...] | None:
        """Return the arguments of `model` for a batch of one sample, or None.

        They are used to count the model's multiply-accumulate operations (MACs), and to trace it
        for export.
        """
        return None

    def exporters(self) -> dict[str, Callable[[Any, Path], float | None]]:
        """Return the task's own writers for `toolkit export`, by format.

        They are called as the entries of `EXPORT_REGISTRY` are, and take priority over those.
        """
        return {}

    # Evaluation

    def inference(self, batch: Batch) -> Any:
        """Return the outputs for an evaluation batch. Each evaluator gets them with the batch.

        A task that has evaluators must define this method, or else `evaluate`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define inference() or evaluate()")

    def default_evaluators(self) -> EvaluatorSpecs:
        """Return the evaluators to use if `TEST.EVALUATORS` is empty.

        Each is a registered name, a mapping with `NAME` and `ARGS`, or an `Evaluator` instance.
        """
        return []

    def has_evaluation(self, datasets: Datasets) -> bool:
        """Return whether there is anything to evaluate, given the `datasets` by name.

        By default that is so if there is a dataset. Override this method to evaluate without data.
        """
        return bool(datasets)

    def evaluate(
        self, datasets: Datasets, plan: BatchPlan, output_dir: Path | None = None
    ) -> Results:
        """Compute the metrics. The default runs `inference` and the evaluators on each dataset.

        Every rank calls this method, in eval mode, without gradients, and with the averaged weights
        if EMA is on. The random numbers that it draws do not affect training. In an override, wrap
        any long loop in `comm.interruptible`, so that a stop signal need not wait for its end.

        Args:
            datasets: the datasets by name, as `build_eval_datasets` returned them.
            plan: the device, the evaluation batch size and this rank's place in the job.
            output_dir: a folder for reports in the final evaluation, and None in periodic
                validation.

        Returns:
            A dict of metrics for each dataset name. Only the result of rank 0 is used.
        """
        results: Results = {}
        for name, dataset in datasets.items():
            evaluators = self.build_evaluators(name, dataset, output_dir)
            for evaluator in evaluators:
                evaluator.reset()
            batches = comm.interruptible(self.build_eval_loader(dataset, plan))
            for batch, outputs, size in self._inferred(batches, evaluators):
                self.eval_batch_size = size
                for evaluator in evaluators:
                    with _noting(f"{type(evaluator).__name__} {BATCH_FAILURE}"):
                        evaluator.process(batch, outputs)
            results[name] = collect_metrics(evaluators)
        return results

    def _inferred(
        self, batches: Iterable[Batch], evaluators: Sequence[Evaluator]
    ) -> Iterator[Inferred]:
        needs_outputs = any(each is not self._mean_loss for each in evaluators)
        for batch in batches:
            with _noting(f"{type(self).__name__}.inference {BATCH_FAILURE}"):
                outputs = self.inference(batch) if needs_outputs else None
            yield batch, outputs, self.eval_batch_size

    def build_evaluators(
        self, name: str, dataset: DatasetLike, output_dir: Path | None
    ) -> list[Evaluator]:
        """Build the evaluators for one evaluation of one dataset.

        They are `given_evaluators`, else those of `TEST.EVALUATORS`, else `default_evaluators()`.
        Besides what `build` offers, an evaluator may take the arguments `dataset`, `dataset_name`,
        `output_dir` and `classes`. If there are none, or with `reports_loss`, one is added for the
        mean loss.

        Args:
            name: the dataset's name in the results.
            dataset: the dataset that will be evaluated.
            output_dir: the folder for reports, or None. The evaluators get its subfolder `name`.
        """
        offered = {
            "dataset": dataset,
            "dataset_name": name,
            "output_dir": output_dir and output_dir / name,
            "classes": self.info.get("classes"),
        }
        with _noting(BUILD_FAILURE):
            self._evaluators = [
                spec
                if hasattr(spec, "process")
                else self.build(EVALUATOR_REGISTRY, spec, "TEST.EVALUATORS", **offered)
                for spec in self._evaluator_specs()
            ]
        # A loss may be undefined for a class that was not trained on.
        if self._evaluators and (not self.reports_loss or self._allows_new_classes()):
            return self._evaluators
        self._mean_loss = self._loss_evaluator(name)
        return [*self._evaluators, self._mean_loss]

    def _evaluator_specs(self) -> Sequence[Any]:
        return self.given_evaluators or self.cfg.TEST.EVALUATORS or self.default_evaluators()

    def _evaluator_kinds(self) -> list[Any]:
        """Return the evaluators that are built already, and the classes of the others."""
        return [
            spec
            if hasattr(spec, "process")
            else bind(EVALUATOR_REGISTRY, spec, "TEST.EVALUATORS").factory
            for spec in self._evaluator_specs()
        ]

    def _allows_new_classes(self) -> bool:
        kinds = self._evaluator_kinds()
        return bool(kinds) and all(getattr(kind, "allows_new_classes", False) for kind in kinds)

    def _loss_evaluator(self, name: str) -> Evaluator:
        # A subclass with its own evaluation loader does not set `eval_batch_size`.
        return MeanLoss(
            self._evaluation_loss, lambda batch: self.eval_batch_size or len(tensors_in(batch)[0])
        )

    def _evaluation_loss(self, batch: Batch, outputs: object) -> Loss | None:
        """Return the loss of the only phase. Those of several, as in a GAN, judge nothing."""
        phase, *others = self.phases()
        if others:
            return None
        count = (lambda batch: SUM) if phase.reduction == "sum" else phase.count
        loss = phase.loss(batch)
        return as_means(loss, count, batch, None) if count else loss

    def best_metric(self, metrics: Sequence[str]) -> str:
        """Choose the metric that decides which weights are best, if `TEST.BEST_METRIC` is empty.

        Args:
            metrics: the names of the first dataset's metrics.

        Returns:
            The first evaluator's `best_metric` if that is among the names, and otherwise the first
                that is not a count. With "", the run reports its last weights.
        """
        chosen = getattr(next(iter(self._evaluators), None), "best_metric", "")
        scores = (name for name in metrics if not name.startswith("num_"))
        return chosen if chosen in metrics else next(scores, "")

    def lower_is_better(self, metric: str) -> bool | None:
        """Return whether a lower value of `metric` is better, for `TEST.BEST_MODE auto`.

        The evaluators' declarations decide first, then the metric's name if it is well known. If
        neither does, the result is None, and the metric cannot choose the best weights.
        """
        return lower_is_better(metric, self._evaluators)

    # Prediction

    def write_predictions(self, request: PredictionRequest) -> None:
        """Write the predictions for `toolkit predict`, in eval mode and without gradients.

        The default classifies images. For that, the task needs a method `preprocess(image)`, a
        method `predict(batch)` that returns probabilities of shape (N, K), and `classes` in its
        `info`.

        Args:
            request: the inputs, the output path and the other arguments of the command.

        Raises:
            UserError: if the task cannot classify images, and does not override this method.
        """
        write_classes(self, request)


@contextmanager
def _noting(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def _name_of_data(spec: CfgNode) -> str:
    if spec.NAME in DATASET_REGISTRY:
        reader = bind(DATASET_REGISTRY, spec, "DATASETS")
        for name, parameter in parameters(reader.factory).items():
            value = reader.arguments.get(name)
            is_path = isinstance(value, Path) or (name == "path" and not file_io.is_url(str(value)))
            if is_path and parameter.default is parameter.empty:
                # In the usual layouts, these parts of a path do not say which data it is.
                path = re.sub(r"(?i)/_?(images|annotations)(\.[^/]*)?$", "", str(value))
                split = re.sub(r"\W+", "_", str(reader.arguments.get("split") or ""))
                return f"{Path(path).stem}_{split}".strip("_") or spec.NAME
    # The query of a URL is left out, because it may hold a token.
    path = urlsplit(spec.NAME).path if file_io.is_url(spec.NAME) else spec.NAME
    return re.sub(r"(?i)\.[ct]sv$", "", Path(path).name)
