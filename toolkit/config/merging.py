"""Merging into a config: plugins' keys, `_BASE_` files, a file, and overrides."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from toolkit.checkpoint.migrations import upgrade_config
from toolkit.utils import Settings, StrPath, UserError, credentials, file_io, find_key
from toolkit.utils.errors import Mistakes, errors_in

from . import plugins, yaml_text
from .keys import Key
from .overrides import apply_override, pair_up, parse_value
from .recipes import find_config, recipe_name
from .section import Section, flatten, merge

MAX_FILES = 64  # in one config's tree of _BASE_ files

# Flipping, moving or recolouring an image keeps its class, but may change a position or a size.
_NOT_FOR_REGRESSION = ("INPUT", "AUGMENTATIONS", ()), ("TEST", "FLIP", False), ("TEST", "SHIFT", 0)


class Layer(NamedTuple):
    """One config file: its text, the plugins that it names, and its other keys."""

    text: str
    plugins: list[str]
    tree: Settings


def merge_file(cfg: Section, name: StrPath, overrides: Sequence[object] = ()) -> None:
    """Merge a file or a recipe into `cfg`, after its plugins' keys and its `_BASE_` files.

    The overrides are applied last. One error reports the mistakes of all files and overrides.
    """
    path = find_config(name)
    layers = read_layers(path)
    # The file may use the keys of the plugins that the overrides name.
    add_plugins(cfg, plugins_of(layers.values(), overrides))
    mistakes = Mistakes()
    for file, layer in layers.items():
        with mistakes, errors_in(file):
            merge(cfg, layer.tree)
            follow_task(cfg, flatten(layer.tree))
    cfg.__dict__["source"] = str(path), layers[path].text
    if path.name in ("config.yaml", "config_min.yaml") and path.with_name("status.json").exists():
        cfg.OUTPUT_DIR = path.parent  # The run's folder may have moved since it was saved.
    elif not cfg.OUTPUT_DIR:
        cfg.OUTPUT_DIR = Path("output", recipe_name(path))
    with mistakes:
        merge_overrides(cfg, overrides)
    mistakes.raise_all()


def source_of(cfg: Section) -> tuple[str, str] | None:
    """Return the path and text of the file that was last merged into `cfg`, or None."""
    return cfg.__dict__.get("source")


def merge_overrides(cfg: Section, words: Sequence[object]) -> None:
    add_plugins(cfg, plugins_of([], words))
    pairs = [(key, value) for key, value in pair_up(words) if key.upper() != "PLUGINS"]
    mistakes = Mistakes()
    # Apply names before arguments. Changing a component's name drops its arguments, and that must
    # affect only the inherited ones, not those given on the same command line.
    for path, value in sorted(pairs, key=lambda pair: pair[0].upper().count(".ARGS")):
        with mistakes:
            apply_override(cfg, path, value)
    mistakes.raise_all()
    follow_task(cfg, dict(pairs))


def follow_task(cfg: Section, written: Iterable[str] = ()) -> None:
    """If the task has become regression since the last merge, reset the recipe's augmentations.

    Those that were assigned in Python stay, and so do those among the keys just `written`.
    """
    is_regression = "TASK" in cfg and cfg.TASK.NAME.lower() == "regression"
    if is_regression and cfg.__dict__.get("had_other_task"):
        own = {tuple(key.upper().split(".")[:2]) for key in written}
        for section, name, value in _NOT_FOR_REGRESSION:
            if (section, name) not in own and name not in cfg[section].assigned:
                merge(cfg[section], {name: value})
    cfg.__dict__["had_other_task"] = not is_regression


def plugins_of(layers: Iterable[Layer], overrides: Sequence[object]) -> list[str]:
    """Return the plugins that the files and the overrides name, with files as absolute paths."""
    names = [plugin for layer in layers for plugin in layer.plugins]
    for key, value in pair_up(overrides):
        if key.upper() == "PLUGINS":
            names += map(plugins.canonical, names_in(parse_value(value, key), key))
    return names


def add_plugins(cfg: Section, names: Iterable[str]) -> None:
    """Import each plugin, let it add its keys to `cfg`, and record it in `cfg.PLUGINS`."""
    for name in names:
        applied = cfg.__dict__.setdefault("applied_plugins", set())
        module = plugins.load_current_plugin(name)
        if name not in cfg.PLUGINS:
            cfg.PLUGINS += (name,)
        if hasattr(module, "add_config") and module.__name__ not in applied:
            applied.add(module.__name__)
            module.add_config(cfg)


def read_layers(top: Path) -> dict[Path, Layer]:
    """Parse a config file and its `_BASE_` files, bases first. No plugin is imported."""
    layers: dict[Path, Layer] = {}

    def read(path: Path, *heirs: Path) -> None:
        if path in heirs:
            raise UserError(f"_BASE_ forms a cycle: {' -> '.join(map(str, (*heirs, path)))}.")
        if len(layers) + len(heirs) >= MAX_FILES:
            raise UserError(f"{top} inherits from more than the limit of {MAX_FILES} files.")
        text = file_io.read_text(path, yaml_text.MAX_BYTES)
        tree = credentials.restore_all(yaml_text.parse(text, path) or {})
        if not isinstance(tree, dict):
            raise UserError(f"{path} is not a config: it should hold `KEY: value` lines.")
        upgrade_config(tree)
        with errors_in(path):
            bases = [find_config(base, path.parent) for base in _pop_names(tree, "_BASE_")]
            names = [plugins.canonical(name, path.parent) for name in _pop_names(tree, "PLUGINS")]
        for base in bases:
            # Two bases may share a file. Merging it again would undo the first one's changes.
            if base not in layers:
                read(base, *heirs, path)
        layers[path] = Layer(text, names, tree)

    read(top)
    return layers


def _pop_names(tree: Settings, key: str) -> tuple[str, ...]:
    return names_in(tree.pop(find_key(tree, key) or key, []), key)


def names_in(value: object, key: str) -> tuple[str, ...]:
    """Return the names in the value of `_BASE_` or `PLUGINS`: one name, a list or a tuple."""
    if isinstance(value, yaml_text.Plain):
        value = yaml_text.parse_tuple(value, key)
    return Key(str, many=True).convert(value, key)
