"""Merging into a config: plugins' keys, `_BASE_` files, a file, and overrides."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from toolkit.checkpoint.migrations import upgrade_config
from toolkit.utils import UserError, credentials
from toolkit.utils.errors import Mistakes, errors_in
from toolkit.utils.file_io import read_text

from . import plugins, yaml_text
from .keys import Key
from .overrides import apply_overrides, pair_up, parse_value
from .recipes import find_config, recipe_name
from .section import Section, find_key, flatten, merge

MAX_FILES = 64  # in one config's tree of _BASE_ files

_NAMES = Key(str, many=True)
_SOURCE = "__source__"
# Flipping, moving or recolouring an image keeps its class, but may change a position or a size.
_NOT_FOR_REGRESSION = {"INPUT.AUGMENTATIONS": (), "TEST.FLIP": False, "TEST.SHIFT": 0}


@dataclasses.dataclass
class Layer:
    """One config file: its text, the plugins that it names, and its other keys."""

    path: Path
    text: str
    plugins: list[str]
    tree: dict[str, Any]


def merge_file(cfg: Section, name: str, overrides: Sequence[Any] = ()) -> None:
    """Merge a file or a recipe into `cfg`, after its plugins' keys and its `_BASE_` files.

    The overrides are applied last. One error reports the mistakes of all files and overrides.
    """
    layers = read_layers(find_config(name, Path.cwd()))
    # The file may use the keys of the plugins that the overrides name.
    add_plugins(cfg, plugins_of(layers, overrides))
    mistakes = Mistakes()
    for layer in layers:
        with mistakes.collect(), errors_in(layer.path), _switching_task(cfg, flatten(layer.tree)):
            merge(cfg, layer.tree)
    path = layers[-1].path
    cfg.__dict__[_SOURCE] = (str(path), layers[-1].text)
    if path.name in ("config.yaml", "config_min.yaml") and path.with_name("status.json").exists():
        cfg.OUTPUT_DIR = path.parent  # the run's folder may have moved since it was saved
    elif not cfg.OUTPUT_DIR:
        cfg.OUTPUT_DIR = Path("output", recipe_name(path))
    with mistakes.collect():
        merge_overrides(cfg, overrides)
    mistakes.raise_all()


def plugins_of(layers: Sequence[Layer], overrides: Sequence[Any]) -> list[str]:
    """Return the plugins that the files and the overrides name, with files as absolute paths."""
    names = [plugin for layer in layers for plugin in layer.plugins]
    for key, value in pair_up(overrides):
        if key.upper() == "PLUGINS":
            given = _NAMES.convert(parse_value(value, key), "PLUGINS")
            names += [plugins.canonical(name, Path.cwd()) for name in given]
    return names


def source_of(cfg: Section) -> tuple[str, str] | None:
    """Return the path and text of the file that was last merged into `cfg`, or None."""
    return cfg.__dict__.get(_SOURCE)


def merge_overrides(cfg: Section, words: Sequence[Any]) -> None:
    add_plugins(cfg, plugins_of([], words))
    pairs = [pair for pair in pair_up(words) if pair[0].upper() != "PLUGINS"]
    with _switching_task(cfg, [key for key, _ in pairs]):
        apply_overrides(cfg, pairs)


@contextlib.contextmanager
def _switching_task(cfg: Section, written: Iterable[str]) -> Iterator[None]:
    """If the keys `written` switch to regression, reset the augmentations that they do not set."""
    before = cfg.get("TASK", {}).get("NAME", "")
    yield
    if before and before.lower() != "regression" and cfg.TASK.NAME.lower() == "regression":
        own = {".".join(key.upper().split(".")[:2]) for key in written}
        apply_overrides(cfg, [pair for pair in _NOT_FOR_REGRESSION.items() if pair[0] not in own])


def add_plugins(cfg: Section, names: Sequence[str]) -> None:
    """Import each plugin, let it add its keys to `cfg`, and record it in `cfg.PLUGINS`."""
    applied: set[Any] = cfg.__dict__.setdefault("__applied__", set())
    for name in names:
        module = plugins.load_current_plugin(name)
        if name not in cfg.PLUGINS:
            cfg.PLUGINS = (*cfg.PLUGINS, name)
        if hasattr(module, "add_config") and module.__name__ not in applied:
            applied.add(module.__name__)
            module.add_config(cfg)


def read_layers(path: Path) -> list[Layer]:
    """Parse a config file and its `_BASE_` files, bases first. No plugin is imported."""
    layers: list[Layer] = []

    def read(path: Path, chain: tuple[Path, ...]) -> None:
        if path in chain:
            raise UserError(f"_BASE_ forms a cycle: {' -> '.join(map(str, (*chain, path)))}.")
        if any(layer.path == path for layer in layers):
            return  # Two bases share this file. Merging it again would undo the first's changes.
        if len(layers) + len(chain) >= MAX_FILES:
            raise UserError(f"{chain[0]} inherits from more than the limit of {MAX_FILES} files.")
        text = read_text(path, yaml_text.MAX_BYTES)
        tree = yaml_text.parse(text, str(path)) or {}
        if not isinstance(tree, dict):
            raise UserError(f"{path} is not a config: it should hold `KEY: value` lines.")
        tree = credentials.restore_all(tree)
        upgrade_config(tree)
        with errors_in(path):
            bases = [find_config(base, path.parent) for base in _pop_names(tree, "_BASE_")]
            names = [plugins.canonical(name, path.parent) for name in _pop_names(tree, "PLUGINS")]
        for base in bases:
            read(base, (*chain, path))
        layers.append(Layer(path, text, names, tree))

    read(path, ())
    return layers


def _pop_names(tree: dict[str, Any], key: str) -> tuple[str, ...]:
    value = tree.pop(find_key(tree, key) or key, [])
    if isinstance(value, yaml_text.Plain):
        value = yaml_text.parse_tuple(value, key)
    return _NAMES.convert(value, key)
