"""Upgrading what earlier releases stored. No other file may name a version.

Format 1 is that of the first release. Format 2 changed the shards of an FSDP run, and added the
config key `RULES`: a run with `RULES 1`, or without the key, computed as the first release did.
Format 3 has one set of rules. What a stored run needs to stay meaningful is data in its checkpoint.

The config loader imports this module, so it imports torch only inside functions.
"""

import re
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from toolkit.utils import CheckpointState, State, UserError

if TYPE_CHECKING:
    import numpy as np
    import torch

    from .lazy import LazyTensor


FORMAT_VERSION = 3

# The key in `info` that lists the settings which `replace_settings` replaced.
_REPLACED = "replaced_settings"
# The key that marks an optimizer's state as ordered by the parameter groups of `RULES 1`.
_FIRST_GROUPS = "first_groups"
# The key in the training state that marks a run which was not asked what a new run is asked.
_UNASKED = "unasked"
# Earlier releases chose these themselves. A resume refuses an answer that changes the number of
# samples, the classes or the channels.
_QUESTIONS = re.compile(
    r"DATASETS\..*\.ARGS\.(label|classes|uncertain|unlabelled)"
    r"|DATASETS\.SKIP_UNREADABLE|INPUT\.CHANNELS|TEST\.BEST_MODE"
)
# Nothing would notice a wrong answer to these, so only the earlier choice is accepted.
_EARLIER_CHOICES = {"exif": "upright", "kpt_shape": [], "scaled": False, "split": "train"}
_FULL_LENGTH_SAMPLERS = ("shuffle", "sequential", "class_balanced", "weighted", "grouped")


def upgrade_config(tree: State) -> None:
    """Bring the keys of a config file, or of a checkpoint's config, up to date in place."""
    tree.pop("RULES", None)


def refuse_newer(state: State, file: Path) -> None:
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{file} has format version {state['format_version']}, but this toolkit reads up to "
            f"{FORMAT_VERSION}. Upgrade the toolkit."
        )


def upgrade(state: State) -> None:
    """Bring a checkpoint up to date in place. Its weights may still be on disk."""
    if state["format_version"] == FORMAT_VERSION:
        return
    first_rules = state["config"].get("RULES", 1) == 1
    upgrade_config(state["config"])
    if first_rules:
        _keep_ddim(state)
    _keep_augmentations(state)
    _keep_columns(state)
    _keep_size_limits(state)
    _keep_texts_joined(state)
    _drop_readers_name(state)
    info = state["info"]
    if "classes" in info:
        info["classes"] = [unicodedata.normalize("NFC", name) for name in info["classes"]]
    # A file that `save_task` wrote has no training state.
    trainer = state.get("trainer")
    if trainer:
        if first_rules:
            _keep_length(state)
            for optimizer in trainer["optimizers"].values():
                optimizer[_FIRST_GROUPS] = True
        _upgrade_data(state, first_rules)
        _upgrade_streams([rank["loader"] for rank in trainer["ranks"]], first_rules)
        _record_given_optimizer(state)
        _regroup_training_state(state)
        _rename_held_out(state)
        state["trainer"][_UNASKED] = True
    state["format_version"] = FORMAT_VERSION


def replace_settings(state: State, new: State) -> None:
    """Change dotted keys of a checkpoint's config, and record the change in its `info`.

    The user's own config file still has the old values. The record lets `with_replaced_settings`
    make the same change there, at this resume and at every later one.
    """
    old = {key: setting_at(state["config"], key) for key in new}
    state["info"].setdefault(_REPLACED, []).append({"old": old, "new": new})
    _assign(state["config"], new)


def with_replaced_settings(cfg: Any, info: State) -> Any:
    """Return a frozen copy of `cfg` with the replacements that a checkpoint's `info` records.

    A setting that the user has changed since the run was stored keeps the user's value.
    """
    cfg = cfg.clone()
    cfg.defrost()
    for change in info.get(_REPLACED, ()):
        if all(setting_at(cfg, key) == value for key, value in change["old"].items()):
            _assign(cfg, change["new"])
    cfg.freeze()
    return cfg


def is_late_answer(state: CheckpointState, key: str, value: object) -> bool:
    """Return whether an upgraded run may be given a setting that it left open.

    A refusal that asks for the setting would otherwise leave the run no way to resume.
    """
    is_upgraded = state.get("trainer", {}).get(_UNASKED)
    if not is_upgraded or setting_at(state["config"], key) not in (None, False, "auto"):
        return False
    argument = key.partition(".ARGS.")[2]
    if argument == "label" and "target_mean" in state["info"]:  # A regression names its columns.
        return list(state["info"]["targets"]) in (value, [value])
    is_earlier_choice = key.startswith("DATASETS.") and _EARLIER_CHOICES.get(argument) == value
    return is_earlier_choice or bool(_QUESTIONS.fullmatch(key))


def setting_at(config: Any, key: str) -> Any:
    """Return the value of a dotted key, or None if the config lacks it."""
    for name in key.split("."):
        if isinstance(config, list | tuple):
            config = {str(index): entry for index, entry in enumerate(config)}
        config = (config or {}).get(name)
    return config


def _assign(config: Any, settings: State) -> None:
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        setting_at(config, section)[name] = value


def _keep_ddim(state: State) -> None:
    """Name DDIM in a video run, because it was the only solver and `auto` now means another."""
    video = state["config"].get("VIDEO")
    if not video:
        return
    scheduler = video["SAMPLE"].setdefault("SCHEDULER", {"NAME": "auto", "ARGS": {}})
    if scheduler["NAME"] == "auto":
        replace_settings(state, {"VIDEO.SAMPLE.SCHEDULER.NAME": "ddim"})


def _keep_augmentations(state: State) -> None:
    """Keep the augmentations that a regression inherited from a recipe for classes."""
    config = state["config"]
    if str(setting_at(config, "TASK.NAME")).lower() != "regression":
        return
    for key, unset in ("INPUT.AUGMENTATIONS", ()), ("TEST.FLIP", False), ("TEST.SHIFT", 0):
        if stored := setting_at(config, key):
            _assign(config, {key: unset})  # This is what the user's recipe gives now.
            replace_settings(state, {key: stored})


def _keep_columns(state: State) -> None:
    """Name the several targets that a run read from a table, whose choice may now be refused."""
    names = list(state["info"].get("targets", ()))
    for index, entry in enumerate(setting_at(state["config"], "DATASETS.TRAIN") or ()):
        is_table = entry["NAME"].lower().endswith((".csv", ".tsv", ".txt"))
        if len(names) > 1 and is_table and "label" not in map(str.lower, entry["ARGS"]):
            replace_settings(state, {f"DATASETS.TRAIN.{index}.ARGS.classes": names})


def _keep_size_limits(state: State) -> None:
    """Shorten a detector's `INPUT.SIZE` to its two least numbers, which were the ones used."""
    sizes = setting_at(state["config"], "INPUT.SIZE") or ()
    if "DETECTION" in state["config"] and len(sizes) > 2:
        _assign(state["config"], {"INPUT.SIZE": tuple(sizes)})  # A loaded config has tuples.
        replace_settings(state, {"INPUT.SIZE": tuple(sorted(sizes)[:2])})


def _keep_texts_joined(state: State) -> None:
    """A classifier learned from two text columns as one text, where a new run gets a pair."""
    if "classes" in state["info"] and len(setting_at(state["config"], "TEXT.COLUMN") or ()) == 2:
        state["config"]["TEXT"]["PAIR"] = True
        replace_settings(state, {"TEXT.PAIR": False})


def _drop_readers_name(state: State) -> None:
    """Results are now named after their data. A bare metric is the first dataset's, as before."""
    config = state["config"]
    name, _, metric = (setting_at(config, "TEST.BEST_METRIC") or "").partition("/")
    first = setting_at(config, "DATASETS.VAL.0") or setting_at(config, "DATASETS.TEST.0")
    if metric and first and first["NAME"] == name:
        replace_settings(state, {"TEST.BEST_METRIC": metric})


def _keep_length(state: State) -> None:
    """Give the run's length in steps, because an epoch had the length of the dataset."""
    solver = state["config"]["SOLVER"]
    size = state["trainer"]["circumstances"].get("training set's size")
    if not size or setting_at(state["config"], "DATALOADER.SAMPLER.NAME") in _FULL_LENGTH_SAMPLERS:
        return
    steps = size // solver["IMS_PER_BATCH"]
    if solver["MAX_EPOCHS"]:
        length = solver["MAX_EPOCHS"] * steps
        replace_settings(state, {"SOLVER.MAX_EPOCHS": 0, "SOLVER.MAX_ITER": length})
    if str(solver["WARMUP"]).endswith("ep"):
        replace_settings(state, {"SOLVER.WARMUP": round(float(solver["WARMUP"][:-2]) * steps)})


def _upgrade_data(state: State, first_rules: bool) -> None:
    """Keep those parts of the record of the data that are still computed in the same way."""
    trainer = state["trainer"]
    data = state["config"]["DATASETS"]
    datasets = {"DATASETS.TRAIN": {"size": trainer["circumstances"].get("training set's size")}}
    for key, old in trainer.get("data", {}).items():
        kept = ("size", "contents", "times") if old["contents"] else ("size",)
        datasets[key] = {name: old[name] for name in kept}
    trainer["data"] = {"datasets": datasets, "held_out": {"ignores_groups": first_rules}}
    # A key that nothing read had no effect. Today it would hold out samples that were trained on.
    unused = {f"DATASETS.{name}": 0 for name in ("VAL_FRACTION", "FOLDS", "FOLD") if data.get(name)}
    read = trainer["ranks"][0].get("keys_read")
    if unused and read is not None and unused.keys().isdisjoint(read):
        replace_settings(state, unused)


def redraw_split(
    record: State, dataset: Any, task: type[Any], splits: ModuleType, data: Any
) -> "np.ndarray":
    """Draw the split of a run that did not store it, as that run's kind of task did.

    Args:
        record: the checkpoint's record of the data, whose `held_out` is a dict in place of rows.
        dataset: all the training data.
        task: the task's class.
        splits: the module `toolkit.data.splits`, which this package may not import.
        data: the config's `DATASETS`.
    """
    import numpy as np
    from torch.utils.data import ConcatDataset

    # If every sample was trained on, the task made a split of its own, or none.
    if len(dataset) == record["datasets"]["DATASETS.TRAIN"]["size"]:
        return np.empty(0, dtype=np.int64)
    bases = {kind.__name__ for kind in task.__mro__}
    strata = task.split_strata(dataset)
    is_joined = isinstance(dataset, ConcatDataset)
    # Detection joined its datasets into one that had no parts, groups or sequences.
    has_parts = is_joined and "DetectionTask" not in bases
    parts = dataset.datasets if has_parts else [dataset]
    has_groups = has_parts if is_joined else hasattr(dataset, "groups")
    groups = None
    if has_groups and bases.isdisjoint({"VideoTask", "TextTask"}):
        groups = splits.index_of(dataset).groups

    def draw(labels: np.ndarray) -> Any:
        kept_whole = None if record["held_out"]["ignores_groups"] else groups
        return splits.draw(data, labels, kept_whole, strata is None)

    def labels_of(part: Any) -> Any:
        is_listed = hasattr(part, "labels") or hasattr(part, "targets")
        return splits.if_few(splits.index_of(part).labels if is_listed else None, len(part))

    def draw_part(part: Any) -> Any:
        is_seen = "VideoTask" not in bases and not isinstance(part, ConcatDataset)
        if "TextTask" in bases:  # Of texts, only packed documents were a sequence.
            is_seen = type(part).__name__ == "PackedText"
        if is_seen and getattr(part, "is_sequence", False):
            return splits.block(data, len(part))
        return draw(labels_of(part))

    if strata is not None or ("ImageTask" in bases and "SegmentationTask" not in bases):
        held = draw(splits.class_labels(dataset) if strata is None else strata)
    elif has_parts and groups is not None:
        held = draw(np.concatenate([labels_of(part) for part in parts]))
    else:
        held = np.concatenate([draw_part(part) for part in parts])
    return np.flatnonzero(held)


def _record_given_optimizer(state: State) -> None:
    """Let a run of `fit` go on as it began. It left out partial batches, and recorded no optimizer.

    It also seeded its sampler itself. The config keeps naming the optimizer that it did, whatever
    `fit` would record now.
    """
    given = state["info"].get("given")
    solver = state["config"]["SOLVER"]
    if given is None:
        return
    given.update(drop_last=True, sampler_seed=False)
    if given["optimizer"] not in ("None", "dict", solver["OPTIMIZER"]["NAME"]):
        first = next(iter(state["trainer"]["configured"].values()))[0]
        solver.update(BASE_LR=first["lr"], WEIGHT_DECAY=first.get("weight_decay") or 0.0)
        kept = {f"SOLVER.OPTIMIZER.{key}": value for key, value in solver["OPTIMIZER"].items()}
        state["info"].setdefault(_REPLACED, []).append({"old": {}, "new": kept})


def narrow_to_samplers(state: CheckpointState, sizes: Mapping[str, tuple[Any, Any]]) -> None:
    """Make the record of a run of `fit` count only the samples that its DataLoaders give.

    It counted their whole datasets, and validated on all samples, so those scores are dropped.

    Args:
        state: the checkpoint that is resumed.
        sizes: by the record's key, the size of each whole dataset and of the part that is used.
    """
    trainer = state["trainer"]
    records = trainer["data"]["datasets"]
    for key, (whole, used) in sizes.items():
        record = records.get(key, {})
        if "samples" not in record and record.get("size") == whole != used:
            records[key] = {"size": used}
            if key != "DATASETS.TRAIN":
                trainer["validation"].update(best={}, latest={}, waited=0)


def _upgrade_streams(loaders: list[Any], first_rules: bool) -> None:
    """Rename the keys of each rank's position in a stream, which may be inside a combined loader.

    The first rules split a stream in a way that could drop samples, so such a run starts a new
    pass.
    """
    if not isinstance(loaders[0], dict):
        return
    if "lanes" not in loaders[0]:
        for key in loaders[0]:
            _upgrade_streams([loader.get(key) for loader in loaders], first_rules)
        return
    positions = [position for loader in loaders for position in loader["lanes"] if position]
    next_pass = 1 + max((position["lap"] for position in positions), default=-1)
    for position in positions:  # Readers that have yet to begin share one position.
        position["epoch"] = position["lap"]
    for loader in loaders:
        loader["readers"] = loader.pop("lanes")
        if first_rules:
            loader.update(readers=[], layout=None, progress=[next_pass, 0, 0])
        elif layout := loader["layout"]:
            layout.update(by_worker=layout.pop("by_lane"), readers=layout.pop("lanes"))


def _regroup_training_state(state: State) -> None:
    """Move the state of validation and EMA out of the hooks, and let no test data stop a run."""
    trainer = state["trainer"]
    datasets = state["config"]["DATASETS"]
    for own in trainer["ranks"]:
        own.setdefault("keys_read", [])
        validation = own["hooks"].pop("toolkit.Validation", {})
        trainer["validation"] = validation | {"pending": trainer["validation_pending"]}
        trainer["ema_updates"] = own["hooks"].pop("toolkit.Ema", {}).get("updates", 0)
    trainer["environment"] = trainer.pop("circumstances")
    trainer["shortcuts"] = _earlier_shortcuts(trainer["environment"])
    has_validation = any(datasets.get(key) for key in ("VAL", "VAL_FRACTION", "FOLDS")) or any(
        name.startswith("DATASETS.VAL") for name in trainer["data"]["datasets"]
    )
    if state["config"]["TEST"]["PATIENCE"] and not has_validation:
        replace_settings(state, {"TEST.PATIENCE": 0})


def _rename_held_out(state: State) -> None:
    """Give the held-out data of a generative task, which was called `val`, the usual name."""
    config = state["config"]
    trainer = state["trainer"]
    datasets = trainer["data"]["datasets"]
    old_name = "DATASETS.VAL: val"
    if "DIFFUSION" not in config or config["DATASETS"]["VAL"] or old_name not in datasets:
        return
    datasets["DATASETS.VAL: held_out"] = datasets.pop(old_name)
    for record in filter(None, map(trainer["validation"].get, ["latest", "best"])):
        record["results"] = {"held_out": record["results"]["val"]}
    metric = config["TEST"]["BEST_METRIC"]
    if metric.startswith("val/"):
        replace_settings(state, {"TEST.BEST_METRIC": metric.replace("val", "held_out", 1)})


def _earlier_shortcuts(environment: State) -> dict[str, str | None]:
    """Return the proof's verdicts for a run that began without one.

    The run keeps its split, and stays without kernels if it had none. The rest is checked anew.
    """
    chunks = environment.get("number of accumulation steps", 1)
    ranks = environment["process count"]
    split = f"a batch split over {ranks} process(es) and {chunks} chunk(s) each"
    had_kernels = environment.pop("use of MODEL.CPU_KERNELS", False)
    return {split: "not checked"} if had_kernels else {split: "not checked", "CPU kernels": None}


def regroup_optimizer(
    saved: State,
    optimizer: "torch.optim.Optimizer",
    module: "torch.nn.Module",
    rebuild: Callable[..., "torch.optim.Optimizer"],
) -> bool:
    """Reorder an optimizer's stored state in place, if its parameters were grouped another way.

    torch stores the state by each parameter's position in the groups. Under `RULES 1`, fewer
    parameters were exempt from weight decay, and Muon trained embedding tables too. A parameter
    that has moved to another kind of optimizer starts with fresh state.

    Args:
        saved: the stored state dict.
        optimizer: the optimizer that is to load it.
        module: the module that the optimizer trains.
        rebuild: builds the optimizer again, given the names of the norms and biases, and any values
            to offer it.

    Returns:
        Whether the state was reordered. Its groups then have the settings of `optimizer`.
    """
    from torch import nn

    from toolkit.utils.torch_compat import BatchOrInstanceNorm

    if not saved.pop(_FIRST_GROUPS, False):
        return False
    norms = (BatchOrInstanceNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
    exempt = [
        name
        for name, _ in module.named_parameters()
        if isinstance(module.get_submodule(name.rpartition(".")[0]), norms)
        or re.search(r"(^|[._])bias(_[^.]*)?$", name)
    ]
    now = optimizer.param_groups
    # Muon treats embedding tables as matrices if it is shown a module that has none.
    offered = {"module": nn.Module()} if any("ns_steps" in group for group in now) else {}
    before = rebuild(exempt, **offered).param_groups
    old, new = ([list(map(id, group["params"])) for group in groups] for groups in (before, now))
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    # If the sizes differ, the trainer has its own `build_optimizer`, which the rules never changed.
    if old == new or sizes != list(map(len, old)):
        return False
    earlier = [(id(each), "betas" in group) for group in before for each in group["params"]]
    later = [(id(each), "betas" in group) for group in now for each in group["params"]]
    positions = {key: index for index, key in enumerate(later)}
    moved = list(map(positions.get, earlier))
    saved["state"] = {
        moved[i]: state for i, state in saved["state"].items() if moved[i] is not None
    }
    saved["param_groups"] = optimizer.state_dict()["param_groups"]
    return True


def open_shards(state: State, owner: Path, verify: bool) -> "Mapping[Any, LazyTensor]":
    """Return the tensors in a checkpoint's shard folder, by the markers that stand for them.

    In format 1, each rank wrote an archive with a list of its own shards.
    """
    import torch

    from .archive import load_archive
    from .lazy import LazyTensor
    from .shard_folder import existing_shard, open_shard_folder

    folder = owner.with_name(Path(state["shards"]["folder"]).name)
    if state["format_version"] > 1:
        return open_shard_folder(folder, owner, verify)
    paths = [folder / f"rank{rank}.pth" for rank in range(state["shards"]["count"])]
    ranks = [load_archive(existing_shard(path, owner), True, verify)["tensors"] for path in paths]

    def joined(*parts: LazyTensor) -> LazyTensor:
        whole = torch.empty(
            sum(map(len, parts)), *parts[0].shape[1:], dtype=parts[0].dtype, device="meta"
        )
        # The rows are copied so that they do not keep the whole tensor in memory.
        return LazyTensor.like(whole, lambda rows: torch.cat(parts)[rows or ...].clone())

    return dict(enumerate(map(joined, *ranks)))
