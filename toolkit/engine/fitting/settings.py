"""Turning the arguments of `fit` into a config, and into a record of the objects among them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, count, product
from pathlib import Path
from types import FunctionType

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from toolkit.config import CfgNode, get_cfg, load_config
from toolkit.config.components import parameters
from toolkit.config.section import flatten
from toolkit.runs import RunFolder
from toolkit.solver import OPTIMIZER_REGISTRY
from toolkit.utils import Settings, StrPath, UserError, digest
from toolkit.utils.errors import errors_in

Config = CfgNode | StrPath | None
Overrides = Mapping[str, object] | Sequence[object] | None
Arguments = dict[str, Settings]  # The config values that each argument settles.

_DEFAULTS = {
    "TASK": "supervised",
    "MODEL.NAME": "",
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.OPTIMIZER": "adamw",
    "SOLVER.BASE_LR": 1e-3,
}
_ARGUMENTS = {
    "--resume": "resume=True",
    "another OUTPUT_DIR": "another output_dir",
    "Set DATASETS.VAL,": "Give `val`,",
    "SOLVER.IMS_PER_BATCH is": "The batch_size is",
    "Set SOLVER.MAX_ITER: SOLVER.MAX_EPOCHS": 'Give overrides={"SOLVER.MAX_ITER": steps}: `epochs`',
}
# These settings only choose torch's kernels, or are what tells AdamW from Adam.
_NEUTRAL = {"foreach", "fused", "capturable", "decoupled_weight_decay"}
_PLAIN = bool, int, float, str, type(None)


def assign(cfg: CfgNode, settings: Overrides) -> None:
    pairs = chain(*settings.items()) if isinstance(settings, Mapping) else settings or ()
    cfg.merge_from_list(list(pairs))


def base_config(config: Config, batch_size: int) -> CfgNode:
    """Return a config to change. A file that names no training data adds to `fit`'s defaults."""
    if isinstance(config, CfgNode):
        cfg = config.clone()
        cfg.defrost()
        return cfg
    cfg = get_cfg()
    if not (config and load_config(config).DATASETS.TRAIN):
        assign(cfg, _DEFAULTS | {"SOLVER.IMS_PER_BATCH": batch_size})
    if config:
        cfg.merge_from_file(config)
    return cfg


def apply_arguments(cfg: CfgNode, arguments: Arguments, overrides: Overrides) -> None:
    """Apply the config values of each named argument, then `overrides`, which may not undo them."""
    settled = {"MODEL.NAME": "`model`", "MODEL.ARGS": "`model`"}
    for argument, settings in arguments.items():
        for key, value in settings.items():
            if value is not None:
                with errors_in(argument):
                    assign(cfg, {key: value})
                # A name leaves the component's ARGS open.
                is_name = isinstance(value, str) and key.endswith(("OPTIMIZER", "SCHEDULER"))
                settled[f"{key}.NAME" if is_name else key] = argument
    before = flatten(cfg)
    assign(cfg, overrides)
    after = flatten(cfg)
    for key, prefix in product(before | after, settled):
        if f"{key}.".startswith(f"{prefix}.") and before.get(key) != after.get(key):
            raise UserError(
                f"{settled[prefix]} settles {prefix} already. Remove {prefix} from `overrides`."
            )


def in_python_terms(message: str) -> str:
    """Replace a message's flags and keys by the arguments of `fit` that stand for them."""
    for term, argument in _ARGUMENTS.items():
        message = message.replace(term, argument)
    return message


def new_folder() -> Path:
    """Make the first folder `output/fit-N` that does not exist."""
    RunFolder("output").create()
    for number in count(1):
        folder = Path("output", f"fit-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def optimizer_settings(optimizer: torch.optim.Optimizer) -> Settings:
    """Return the config values that describe a built optimizer.

    It gets its registered name if that entry takes all its settings, and else `given/NAME`.
    """
    groups = [
        _plain_part(group | {"lr": float(group.get("initial_lr", group["lr"]))})
        for group in optimizer.param_groups
    ]
    name = type(optimizer).__name__
    first = groups[0]
    is_torchs = type(optimizer) is getattr(torch.optim, name, None)
    accepted = parameters(OPTIMIZER_REGISTRY.get(name)) if is_torchs else {}
    arguments = {key: value for key, value in first.items() if key not in ("lr", "weight_decay")}
    others = arguments.keys() - accepted - _NEUTRAL
    if is_torchs and not any(map(first.get, others)) and all(group == first for group in groups):
        name = name.lower()
        arguments = {k: v for k, v in arguments.items() if k in accepted}
    else:
        name = f"given/{name}"
        arguments = {k: v for k, v in arguments.items() if k not in _NEUTRAL}
        for number, group in enumerate(groups[1:], 1):
            arguments[f"group_{number}"] = {k: v for k, v in group.items() if v != first.get(k)}
    return {
        "SOLVER.OPTIMIZER": {"NAME": name, "ARGS": arguments},
        "SOLVER.BASE_LR": first["lr"],
        "SOLVER.WEIGHT_DECAY": first.get("weight_decay") or 0.0,
        "SOLVER.GROUPS": [],
        "SOLVER.LR_MULTIPLIERS": {},
        "SOLVER.LAYER_DECAY": 1.0,
    }


def scheduler_settings(given: Settings) -> Settings:
    """Return the config value that describes a scheduler, which `GivenSchedule` steps."""
    scheduler = given["scheduler"]
    arguments = _plain_part(given)
    if isinstance(scheduler, LRScheduler):
        arguments["settings"] = describe(scheduler, with_code=False)
    return {
        "SOLVER.SCHEDULER": {"NAME": f"given/{name_of(scheduler)}", "ARGS": arguments},
        "SOLVER.WARMUP": 0,
    }


def _plain_part(values: Settings) -> Settings:
    """Return the settings that a config can hold."""
    return {
        key: value
        for key, value in values.items()
        if key != "initial_lr"
        and all(isinstance(each, _PLAIN) for each in (value if type(value) is tuple else [value]))
    }


def name_of(thing: object) -> str:
    """Name an object alike in every process, so that a resume can detect a different one."""
    if isinstance(thing, nn.Module) and not list(thing.children()):
        plain = {k: v for k, v in vars(thing).items() if type(v) in (int, float, str)}
        return f"{type(thing).__name__}{plain or ''}"
    if isinstance(thing, str | None):
        return str(thing)
    return getattr(thing, "__name__", type(thing).__name__)


def describe(thing: object, with_code: bool = True) -> str:
    """Describe a loss, a step or a scheduler by its settings, and a function also by its code."""
    inner = partial(describe, with_code=with_code)
    if isinstance(thing, _PLAIN):
        return repr(thing)
    if isinstance(thing, Tensor):
        return digest(thing)
    if isinstance(thing, list | tuple):
        return f"[{', '.join(map(inner, thing))}]"
    if isinstance(thing, Mapping):
        return ", ".join(f"{key}={inner(value)}" for key, value in thing.items())
    if isinstance(thing, partial):
        return f"{inner(thing.func)}({inner(thing.keywords)})"
    if isinstance(thing, LRScheduler):
        # Of a scheduler's private attributes, only those that hold other schedulers are settings.
        kept = {
            k: v
            for k, v in vars(thing).items()
            if k[0] != "_" or k in ("_schedulers", "_milestones")
        }
        return f"{name_of(thing)}({inner(kept)})"
    if isinstance(thing, nn.Module):
        text = re.sub(r"0x\w+", "", repr(thing)) + name_of(thing)
        return digest(text + inner(getattr(thing, "hparams", None)))
    thing = getattr(thing, "__func__", thing)
    if with_code and isinstance(thing, FunctionType):
        code = thing.__code__
        values = [*code.co_consts, *map(thing.__globals__.get, code.co_names)]
        values += thing.__defaults__ or ()
        with suppress(ValueError):  # A variable may have no value yet.
            values += [cell.cell_contents for cell in thing.__closure__ or ()]
        return digest([code.co_code, code.co_names, [v for v in values if isinstance(v, _PLAIN)]])
    return name_of(thing)
