"""`fit`, `evaluate` and `predict`, for a model and data that are already Python objects."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from toolkit.data import index_of, is_map_dataset
from toolkit.data.given import BATCH_SIZE, GivenTrainingData
from toolkit.evaluation.batches import join_outputs
from toolkit.evaluation.evaluator import to_host
from toolkit.tasks.given import Step, StepTask
from toolkit.tasks.lightning import LightningTask
from toolkit.utils import Metrics, Preempted, StrPath, UserError, comm

from ..build import settle_config
from ..loop import HookBase
from ..parallel.placement import Placement
from ..runtime import Runtime
from ..scoring import Scorer
from .model import GivenModel, failure_on
from .result import FitResult
from .settings import (
    Arguments,
    Config,
    Overrides,
    apply_arguments,
    assign,
    in_python_terms,
    new_folder,
)
from .solver import GivenSolver
from .trainer import FitTrainer


def fit(
    model: nn.Module,
    train: object = None,
    *,
    val: object = None,
    test: object = None,
    loss: object = None,
    step: Step | None = None,
    optimizer: object = None,
    scheduler: object = None,
    evaluators: object = None,
    hooks: Sequence[HookBase] | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    output_dir: StrPath | None = None,
    config: Config = None,
    overrides: Overrides = None,
    resume: bool = False,
) -> FitResult:
    """Train `model` in place, in a script, in a notebook or under torchrun.

    The run writes the same folder as any other, with checkpoints, logs and results. Afterwards
    `model` holds the weights that were scored: the best ones if there is validation data, otherwise
    the last, and their average if EMA is on. The model is back on its original device and in its
    original training or eval modes. The global random generators, the optimizer's rates and the
    scheduler are as they were.

    Args:
        model: a module, a `Task` or a LightningModule. A DDP or `DataParallel` wrapper is removed.
        train: the training data: a dataset, a `DataLoader`, or a tuple `(inputs, targets)` of
            tensors, arrays or pandas objects with one row per sample. A `Task` or a LightningModule
            that has its own data may go without.
        val: the validation data, which chooses the best weights. It takes the same forms as
            `train`, or is a dict of them by name.
        test: the test data, in the same forms as `val`.
        loss: a function of `(outputs, targets)`, or a registered name. The default is the config's
            `LOSS` if that was changed, else the loss that the model itself returns, else
            cross-entropy for integer targets and the mean squared error for floating-point ones.
        step: instead of `loss`, a function of `(model, batch)` that returns the batch's mean loss,
            or a dict of terms. It gives the validation loss too.
        optimizer: an optimizer that is already built, a function that builds one from a list of
            parameters, or a registered name. The default is AdamW.
        scheduler: a torch or transformers scheduler, a function that builds one from the optimizer,
            or a registered name. It steps after every batch, unless it is given as
            `{"scheduler": scheduler, "interval": "epoch"}`. The default is a cosine, for any
            optimizer.
        evaluators: functions of `(outputs, targets)`, `Evaluator` instances, torchmetrics' metrics
            or registered names, in a list or by name in a dict. By default they suit the loss.
        hooks: hook instances, which run after those of the config's `HOOKS`.
        epochs: the length of the run. The default is 10.
        lr: the learning rate. The default is 0.001.
        batch_size: the samples in a step, over all processes. The default is the DataLoader's, or
            else 64, or half the dataset if that is less.
        output_dir: the run's folder. The default is a new folder `output/fit-N`.
        config: a config, the path of a YAML file, or a recipe's name. A `Task` that was built with
            a config has that by default. A file that names no training data changes only the
            settings that it has.
        overrides: config keys with their values, as a dict or as a flat list of keys and values.
            They take priority over `config`.
        resume: continue the run in `output_dir`, if there is one. Pass the same kinds of model,
            loss and optimizer as the first time.

    Returns:
        The metrics by dataset name, as in `result["test"]["accuracy"]`, with the run's `history`.
            The names are `val` and `test`, or the keys of the dicts that were passed.

    Raises:
        UserError: for a mistake in the arguments, the data or the config.
        RunError: if a loss or gradient becomes NaN or infinite, or a checkpoint cannot be written.
        Preempted: after a stop signal or an interrupt, once the run has been saved.
    """
    given = GivenModel(model, loss, step, evaluators)
    with ExitStack() as undo, given.borrow():
        task = given.task
        if isinstance(task, LightningTask) and train is None:
            train = task.own_loader("train_dataloader")
            val = task.own_loader("val_dataloader") if val is None else val
        if train is None and task is not given.model:
            raise UserError("fit needs data to train a model on. Give it as the second argument.")
        data = None if train is None else GivenTrainingData(train, given.encoding, task is None)
        if batch_size and data and data.loader is not None and data.loader.batch_size is None:
            raise UserError("The DataLoader makes its own batches. Leave out `batch_size`.")
        splits = {"VAL": given.read_named(val, "val"), "TEST": given.read_named(test, "test")}
        if isinstance(task, LightningTask):
            task.test_names = list(splits["TEST"])
        solver = GivenSolver(given, optimizer, scheduler, lr, undo)

        cfg = given.base_config(config, data.default_batch_size() if data else BATCH_SIZE)
        if data:
            assign(cfg, data.settings())
        sizes = [each.batch_size() for split in splits.values() for each in split.values()]
        if any(sizes):
            cfg.TEST.IMS_PER_BATCH = min(filter(None, sizes))
        arguments: Arguments = {
            "`epochs`": {"SOLVER.MAX_EPOCHS": epochs},
            "`batch_size`": {"SOLVER.IMS_PER_BATCH": batch_size},
            "`output_dir`": {"OUTPUT_DIR": output_dir},
        }
        apply_arguments(cfg, arguments | solver.settings, overrides)
        if resume and not cfg.OUTPUT_DIR:
            raise UserError(
                'To resume, name the folder of the run, as in output_dir="output/mine".'
            )
        cfg.OUTPUT_DIR = cfg.OUTPUT_DIR or comm.decided_by_main(new_folder)

        try:
            trainer = FitTrainer(cfg, resume, given, data, splits, solver, hooks or ())
            results = trainer.train()
        except Preempted as stop:
            raise Preempted(
                f"{stop} To continue, call fit again with that output_dir and resume=True."
            ) from None
        except UserError as error:
            error.args = (in_python_terms(str(error)),)
            raise
        names = {
            "classes_": trainer.task.info.get("classes"),
            "feature_names_in_": given.encoding.features,
        }
        vars(given.model).update({name: list(values) for name, values in names.items() if values})
        comm.synchronize()  # Rank 0 has written the history, which every rank now reads.
        return FitResult(results, trainer.output_dir, trainer.best_step())


def evaluate(
    model: nn.Module,
    data: object,
    *,
    loss: object = None,
    step: Step | None = None,
    evaluators: object = None,
    batch_size: int | None = None,
    config: Config = None,
    overrides: Overrides = None,
) -> Metrics:
    """Score a model as it is, as `fit` scores its validation data. Nothing is written.

    Args:
        model: a module, a `Task` or a LightningModule.
        data: one dataset, in any form that `fit` takes.
        loss: as for `fit`.
        step: as for `fit`.
        evaluators: as for `fit`.
        batch_size: the samples in a batch of each process. The default is the DataLoader's, or 64.
        config: as for `fit`. It gives the device, the precision and the workers.
        overrides: as for `fit`.

    Returns:
        The metrics by name, on every process.

    Raises:
        UserError: for a mistake in the arguments, the data or the config.
    """
    given = GivenModel(model, loss, step, evaluators, "validation|test|transfer")
    with _scoring(given, data, batch_size, config, overrides) as (scorer, dataset):
        outputs = scorer.task.info.get("num_classes")
        names = given.encoding.classes
        if names and not given.encoding.known_classes and outputs not in (None, len(names)):
            raise UserError(
                f"The data has {len(names)} of the model's {outputs} classes, so their numbers are "
                "unknown. Set model.classes_ to the list of all their names, in the model's order."
            )
        return scorer.score({"data": scorer.task.checked(dataset, "The data")})["data"]


def predict(
    model: nn.Module,
    data: object,
    *,
    batch_size: int | None = None,
    config: Config = None,
    overrides: Overrides = None,
) -> Any:
    """Run a model on data, in eval mode and without gradients. Nothing is written.

    Args:
        model: a module, a `Task`, whose `inference` is run, or a LightningModule.
        data: the inputs alone, or data in any form that `fit` takes, whose targets are not used.
        batch_size: the samples in a batch of each process. The default is the DataLoader's, or 64.
        config: as for `fit`. It gives the device, the precision and the workers.
        overrides: as for `fit`.

    Returns:
        The outputs for all samples, in the data's order, on the CPU and on every process. They are
            a tensor, or a tuple or a dict of tensors if the model returns one. Outputs whose shapes
            differ between batches come as a list of samples.

    Raises:
        UserError: for a mistake in the arguments, the data or the config.
    """
    given = GivenModel(model, None, None, None, "predict|transfer")
    given.task = given.task or StepTask(given.model, lambda model, batch: {})
    if isinstance(data, list) and data and _holds_numbers(data[0]):
        data = given.encoding.inputs(data)  # Its rows are inputs, and not pairs with a target.
    with _scoring(given, data, batch_size, config, overrides) as (scorer, dataset):
        task = scorer.task
        plan = scorer.plan
        is_stream = not is_map_dataset(dataset)
        if is_stream:  # Processes would take its items in turns, so each runs all of them instead.
            plan = replace(plan, rank=0, world_size=1)
        own = []
        with scorer.evaluating():
            for batch in comm.interruptible(task.build_eval_loader(dataset, plan)):
                try:
                    own.append((to_host(task.inference(batch)), task.eval_batch_size))
                except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
                    raise UserError(
                        f"The model {failure_on(batch, error)} Give it data like that of its "
                        "training, with one row for each sample."
                    ) from error
        parts = own if is_stream else comm.all_gather_items(own)
        outputs, sizes = zip(*parts, strict=True)
        return join_outputs(outputs, sizes)


def _holds_numbers(row: object) -> bool:
    return isinstance(row, int | float) or (isinstance(row, list) and all(map(_holds_numbers, row)))


@contextmanager
def _scoring(
    given: GivenModel, data: object, batch_size: int | None, config: Config, overrides: Overrides
) -> Iterator[tuple[Scorer, Any]]:
    with given.borrow():
        encoding = given.encoding
        encoding.classes = list(encoding.known_classes)
        encoding.features = list(encoding.known_features)
        read = given.read(data)
        dataset = read.for_evaluation()
        if index_of(dataset).size == 0:
            raise UserError("The data has no samples.")
        cfg = given.base_config(config, BATCH_SIZE)
        if read.loader is not None:
            cfg.TEST.IMS_PER_BATCH = read.batch_size()
            cfg.DATALOADER.NUM_WORKERS = read.loader.num_workers
        apply_arguments(cfg, {"`batch_size`": {"TEST.IMS_PER_BATCH": batch_size}}, overrides)
        runtime = Runtime.from_config(settle_config(cfg))
        with runtime.applied(training=False):
            classes = encoding.classes or index_of(dataset).classes
            task = given.build_task(runtime.cfg, {"classes": classes} if classes else {}, read)
            yield Scorer(Placement(task, runtime)), dataset
