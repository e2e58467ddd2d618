"""Merging into a config: plugins' keys, `_BASE_` files, a file, and overrides."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from toolkit.checkpoint.migrations import upgrade_config
from toolkit.utils import UserError
from toolkit.utils.file_io import read_text

from . import plugins, yaml_text
from .keys import Key
from .overrides import apply_overrides, pair_up, parse_value
from .recipes import find_config, recipe_name
from .section import Section, find_key, merge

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


def merge_file(cfg: Section, name: str, more_plugins: Sequence[str] = ()) -> None:
    """Merge a file or a recipe into `cfg`, after its plugins' keys and its `_BASE_` files."""
    layers = read_layers(find_config(name, Path.cwd()))
    add_plugins(cfg, [plugin for layer in layers for plugin in layer.plugins] + list(more_plugins))
    merge_layers(cfg, layers)
    cfg.__dict__[_SOURCE] = (str(layers[-1].path), layers[-1].text)
    path = layers[-1].path
    if path.name in ("config.yaml", "config_min.yaml") and path.with_name("status.json").exists():
        cfg.OUTPUT_DIR = path.parent  # the run's folder may have moved since it was saved
    elif not cfg.OUTPUT_DIR:
        cfg.OUTPUT_DIR = Path("output", recipe_name(path))


def read_layers(path: Path) -> list[Layer]:
    """Parse a config file and its `_BASE_` files, bases first. No plugin is imported."""
    layers: list[Layer] = []
    _read_layers(path, (), layers)
    return layers


def merge_layers(cfg: Section, layers: Sequence[Layer]) -> None:
    for layer in layers:
        try:
            sections = {name: keys for name, keys in layer.tree.items() if isinstance(keys, dict)}
            with _switching_task(cfg, (f"{s}.{key}" for s in sections for key in sections[s])):
                merge(cfg, layer.tree)
        except UserError as error:
            raise UserError(f"{layer.path}: {error}") from None


def source_of(cfg: Section) -> tuple[str, str] | None:
    """Return the path and text of the file that was last merged into `cfg`, or None."""
    source: tuple[str, str] | None = cfg.__dict__.get(_SOURCE)
    return source


def merge_overrides(cfg: Section, words: Sequence[Any]) -> None:
    pairs = pair_up(words)
    add_plugins(cfg, plugins_in(pairs))
    with _switching_task(cfg, (key for key, _ in pairs)):
        apply_overrides(cfg, [pair for pair in pairs if pair[0].upper() != "PLUGINS"])


@contextlib.contextmanager
def _switching_task(cfg: Section, written: Iterable[str]) -> Iterator[None]:
    """If the keys `written` switch to regression, reset the augmentations that they do not set."""
    before = cfg.get("TASK", {}).get("NAME", "")
    yield
    if before and before.lower() != cfg.TASK.NAME.lower() == "regression":
        own = {".".join(key.upper().split(".")[:2]) for key in written}
        apply_overrides(cfg, [pair for pair in _NOT_FOR_REGRESSION.items() if pair[0] not in own])


def plugins_in(pairs: Sequence[tuple[str, Any]]) -> list[str]:
    """Return the plugins that `PLUGINS` overrides name, with files as absolute paths."""
    values = [parse_value(value, key) for key, value in pairs if key.upper() == "PLUGINS"]
    names = [name for value in values for name in _NAMES.convert(value, "PLUGINS")]
    return [plugins.canonical(name, Path.cwd()) for name in names]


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


def _read_layers(path: Path, chain: tuple[Path, ...], layers: list[Layer]) -> None:
    """Append the layers of `path` to `layers`, bases first. `chain` is the files that led here."""
    if path in chain:
        raise UserError(f"_BASE_ forms a cycle: {' -> '.join(map(str, (*chain, path)))}.")
    if any(layer.path == path for layer in layers):
        return  # Two bases share this file. Merging it again would undo the first base's changes.
    if len(layers) + len(chain) >= MAX_FILES:
        raise UserError(f"{chain[0]} inherits from more than the limit of {MAX_FILES} files.")
    text = read_text(path, yaml_text.MAX_BYTES)
    tree = yaml_text.parse(text, str(path)) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} is not a config: it should hold `KEY: value` lines.")
    upgrade_config(tree)
    try:
        bases = [find_config(base, path.parent) for base in _pop_names(tree, "_BASE_")]
        names = [plugins.canonical(name, path.parent) for name in _pop_names(tree, "PLUGINS")]
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    for base in bases:
        _read_layers(base, (*chain, path), layers)
    layers.append(Layer(path, text, names, tree))


def _pop_names(tree: dict[str, Any], key: str) -> tuple[str, ...]:
    written = find_key(tree, key)
    names: tuple[str, ...] = _NAMES.convert(tree.pop(written), key) if written else ()
    return names
