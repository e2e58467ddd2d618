"""`fit`: training a model and data that are already Python objects, with `DefaultTrainer`."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from toolkit.config import CfgNode, get_cfg, load_config, reads
from toolkit.config.section import to_plain
from toolkit.data import BatchPlan, TrainLoader
from toolkit.data.given import GivenData
from toolkit.evaluation.adapters import TorchMetricsEvaluator
from toolkit.launch import join_job_from_environment
from toolkit.runs import RunFolder
from toolkit.solver import OptimizerSpec
from toolkit.tasks import Task
from toolkit.tasks.given import GivenModelTask
from toolkit.tasks.task import Results
from toolkit.utils import UserError, comm, seeding, torch_compat
from toolkit.utils.errors import CAVEAT

from .build import GIVEN
from .loop import HookBase
from .trainer import DefaultTrainer

logger = logging.getLogger(__name__)

_BATCH_SIZE = 64


def fit(
    model: nn.Module,
    train: Any = None,
    *,
    val: Any = None,
    test: Any = None,
    loss: Any = None,
    optimizer: Any = None,
    evaluators: Sequence[Any] = (),
    hooks: Sequence[HookBase] = (),
    config: CfgNode | str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | Sequence[Any] = (),
    resume: bool = False,
) -> Results:
    """Train `model` in place, in a script, in a notebook or under torchrun.

    The run writes the same folder as any other, with checkpoints, logs and results. Afterwards
    `model` holds the weights that were scored: the best ones if there is validation data, otherwise
    the last, and their average if EMA is on. The model is back on its original device and in its
    original training or eval modes, and the global random generators are as they were.

    Args:
        model: a module, which is trained as by the `supervised` task, or a `Task`. A DDP or
            `DataParallel` wrapper is removed.
        train: the training data, as a dataset, a `DataLoader`, or a tuple `(inputs, targets)` of
            tensors or arrays with one row per sample. A `DataLoader` is not iterated; its dataset,
            sampler, `collate_fn` and batch size are used in a loader that can resume. Only a `Task`
            may go without this argument.
        val: the validation data, which chooses the best weights. It takes the same forms as
            `train`, or is a dict of them by name.
        test: the test data, in the same forms as `val`.
        loss: a function of `(outputs, targets)`, or a registered name. The default is the config's
            `LOSS` if that was changed, else the loss that the model itself returns, else
            cross-entropy for integer targets and the mean squared error for floating-point ones.
            Leave it out for a `Task`.
        optimizer: an optimizer that is already built, a function that builds one from a list of
            parameters, or a registered name. The config's schedule applies to each of them.
        evaluators: `Evaluator` instances, torchmetrics metrics or registered names. By default they
            are chosen to suit the targets and the loss.
        hooks: hook instances, which run after those of the config's `HOOKS`.
        config: a config, the path of a YAML file, or a recipe's name. A `Task` has its own by
            default. Otherwise the default is 10 epochs of AdamW at a learning rate of 0.001 with a
            cosine schedule, in batches of 64 or of half the dataset if that is smaller.
        overrides: config keys with their values, as a dict or as a flat list of keys and values.
            They take priority over `config`. Without an `OUTPUT_DIR`, the run gets a new folder
            `output/fit-N`.
        resume: continue the run in `OUTPUT_DIR`, if there is one. Pass the same kinds of model,
            loss and optimizer as the first time.

    Returns:
        The metrics by dataset name, as in `results["test"]["accuracy"]`. The names are `val` and
            `test`, or the keys of the dicts that were passed.

    Raises:
        UserError: for a mistake in the arguments, the data or the config.
        RunError: if a loss or gradient becomes NaN or infinite, or a checkpoint cannot be written.
        Preempted: after a stop signal or an interrupt, once the run has been saved.
    """
    join_job_from_environment()
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    if isinstance(model, Task) and loss is not None:
        raise UserError("A Task has its own loss. Leave the argument `loss` out.")
    if train is None and not isinstance(model, Task):
        raise UserError("fit needs data to train a model on. Give it as the second argument.")
    data = {"VAL": _named(val, "val"), "TEST": _named(test, "test")}
    sizes = [
        size for split in data.values() for each in split.values() if (size := each.batch_size())
    ]
    training = None if train is None else GivenData(train)
    if config is None and isinstance(model, Task):
        config = model.cfg
    cfg = _configure(config, overrides, training, min(sizes, default=0), optimizer, resume)
    trainer = type(
        "FitTrainer",
        (_FitTrainer,),
        {
            "given": {"model": model, "loss": loss, "optimizer": optimizer, "hooks": list(hooks)},
            "data": {"TRAIN": training, **data},
            "evaluators": list(map(_as_evaluator, evaluators)),
        },
    )
    with seeding.isolated_rng(), _returned_as_given(model, optimizer):
        results: Results = trainer(cfg, resume=resume).train()
    return results


class _FitTrainer(DefaultTrainer):
    """Each `fit` makes a subclass that holds its arguments, as some builders are class methods."""

    given: dict[str, Any]
    data: dict[str, Any]
    evaluators: list[Any]

    @classmethod
    def task_class(cls, cfg: CfgNode) -> type[Task]:
        return type(model) if isinstance(model := cls.given["model"], Task) else GivenModelTask

    @classmethod
    def build_train_dataset(cls, cfg: CfgNode) -> Any:
        data = cls.data["TRAIN"]
        return data.dataset if data else cls.task_class(cfg).build_train_dataset(cfg)

    @classmethod
    def build_task(cls, cfg: CfgNode, info: Mapping[str, Any]) -> Task:
        task, objects = cls.given["model"], {k: _name_of(v) for k, v in cls.given.items()}
        for name in "model", "loss", "optimizer":
            if (earlier := info.get(GIVEN, objects)[name]) != objects[name]:
                raise UserError(
                    f"The run in {cfg.OUTPUT_DIR} began with the {name} {earlier}, not "
                    f"{objects[name]}. Give that again, or set another OUTPUT_DIR."
                )
        if isinstance(task, Task):
            task.cfg, task.info = cfg, {**info, **task.info}
        else:
            data = cls.data["TRAIN"]
            sample = data.sample(min(data.batch_size() or cfg.SOLVER.IMS_PER_BATCH, 2))
            task = GivenModelTask(cfg, info, task, cls.given["loss"], sample)
        if task is cls.given["model"] or reads.peek(cfg.TASK, "NAME") == "supervised":
            # The key agrees with the task that is trained, so do not warn that it was never read.
            reads.mark_read(cfg, ["TASK.NAME"])
        task.info[GIVEN] = objects
        task.given_evaluators = cls.evaluators
        return task

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        checked = self.task.checked
        given = {name: checked(data.dataset, name) for name, data in self.data[split].items()}
        return given or super().build_eval_datasets(split)

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        data = self.data["TRAIN"]
        own = data and data.ordered_loader(dataset, plan)
        return own or super().build_train_loader(dataset, plan)

    def build_optimizer(self, spec: OptimizerSpec) -> torch.optim.Optimizer:
        given = self.given["optimizer"]
        if given is None or isinstance(given, str | Mapping):
            return super().build_optimizer(spec)
        if not isinstance(given, torch.optim.Optimizer):
            return given([p for p in spec.module.parameters() if p.requires_grad])
        held = {parameter for group in given.param_groups for parameter in group["params"]}
        if len(self.task.optimizer_specs()) > 1 or held.isdisjoint(self.task.parameters()):
            raise UserError(
                "A built optimizer must hold this model's parameters, and be its only one. Give a "
                "function of the parameters instead, such as lambda p: torch.optim.SGD(p, 0.1)."
            )
        named = self.task.named_parameters()
        if left := [name for name, each in named if each.requires_grad and each not in held]:
            logger.warning(
                "The optimizer lacks %d trainable parameter(s), such as %s, so they do not train. "
                "Add them to it, or freeze them with requires_grad_(False).",
                *(len(left), left[0]),
                extra=CAVEAT,
            )
        return given

    def build_hooks(self) -> list[HookBase]:
        return [*super().build_hooks(), *self.given["hooks"]]


def _as_evaluator(given: Any) -> Any:
    if isinstance(given, str | Mapping) or (
        hasattr(given, "process") and not isinstance(given, type)
    ):
        return given
    if any(kind.__module__ == "torchmetrics.metric" for kind in type(given).__mro__):
        return TorchMetricsEvaluator(given)
    raise UserError(
        "`evaluators` takes instances of Evaluator, torchmetrics' metrics and registered names, "
        f"not {given!r:.60}. For a function of outputs and targets, subclass GatheringEvaluator."
    )


def _named(data: Any, name: str) -> dict[str, GivenData]:
    named = data if isinstance(data, Mapping) else {} if data is None else {name: data}
    return {str(key): GivenData(value) for key, value in named.items()}


def _name_of(thing: Any) -> str:
    """Describe an object alike in every process, so that a resume can detect a different one."""
    if isinstance(thing, nn.Module) and not list(thing.children()):
        plain = {k: v for k, v in vars(thing).items() if type(v) in (int, float, str)}
        return f"{type(thing).__name__}{plain or ''}"
    return (
        str(thing)
        if thing is None or isinstance(thing, str)
        else getattr(thing, "__name__", type(thing).__name__)
    )


def _configure(
    config: Any,
    overrides: Any,
    data: GivenData | None,
    test_batch_size: int,
    optimizer: Any,
    resume: bool,
) -> CfgNode:
    if isinstance(config, str | os.PathLike):
        config = load_config(config)
    cfg = get_cfg() if config is None else config.clone()
    cfg.defrost()
    if config is None:
        cfg.merge_from_list(
            [
                "DATALOADER.NUM_WORKERS",
                0,
                "SOLVER.IMS_PER_BATCH",
                data and data.at_most(_BATCH_SIZE),
            ]
        )
        cfg.merge_from_list(["TASK", "supervised", "MODEL.NAME", ""])
    if config is None and (optimizer is None or isinstance(optimizer, str | Mapping)):
        cfg.merge_from_list(["SOLVER.OPTIMIZER", "adamw", "SOLVER.BASE_LR", 1e-3])
    if isinstance(optimizer, str | Mapping):
        cfg.merge_from_list(["SOLVER.OPTIMIZER", optimizer])
    cfg.merge_from_list(data.settings() if data else [])
    cfg.merge_from_list(["TEST.IMS_PER_BATCH", test_batch_size] if test_batch_size else [])
    pairs = itertools.chain(*overrides.items()) if isinstance(overrides, Mapping) else overrides
    described = to_plain(cfg.MODEL)
    cfg.merge_from_list(list(pairs))
    if any(to_plain(cfg.MODEL)[key] != described[key] for key in ("NAME", "ARGS")):
        raise UserError("fit trains the model that it is given. Remove MODEL.NAME and MODEL.ARGS.")
    if not cfg.OUTPUT_DIR:
        if resume:
            raise UserError('To resume, name the run: overrides={"OUTPUT_DIR": "output/mine"}.')
        cfg.OUTPUT_DIR = comm.decided_by_main(_new_folder)
    cfg.freeze()
    return cfg


def _new_folder() -> Path:
    RunFolder("output").create()
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := Path("output", f"fit-{number}")).mkdir()
            break
    return folder


@contextlib.contextmanager
def _returned_as_given(model: nn.Module, optimizer: Any) -> Iterator[None]:
    """On exit, undo training's changes to these objects, except to weights and optimizer state."""
    devices = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    trained = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    modules = [(each, each.training, vars(each).get("forward")) for each in model.modules()]
    rates = [group["lr"] for group in getattr(optimizer, "param_groups", ())]
    try:
        with contextlib.ExitStack() as undo:
            for module, _, _ in modules:
                undo.enter_context(torch_compat.keeping_call(module))
            yield
    finally:
        for module, training, forward in modules:
            module.training = training
            vars(module).pop("forward", None)
            vars(module).update({"forward": forward} if forward else {})
        for parameter, requires_grad in trained:
            parameter.requires_grad_(requires_grad).grad = None
        for group, rate in zip(getattr(optimizer, "param_groups", ()), rates, strict=True):
            group["lr"] = rate
        if len(devices) == 1:
            model.to(devices.pop())
