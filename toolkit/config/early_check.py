"""Refusing a mistake in a config before the seconds that importing torch takes."""

import difflib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .defaults import get_cfg
from .merging import merge_layers, plugins_in, read_layers
from .overrides import apply_overrides, pair_up
from .plugin_keys import names_used_by
from .recipes import find_config

_TYPO_SIMILARITY = 0.75  # on difflib's scale; two swapped letters in a name of four still count


def check_early(config_file: str | os.PathLike[str], overrides: Sequence[Any] = ()) -> None:
    """Check as much of a config as can be checked without importing torch or any plugin.

    That is the syntax of the files and overrides, and every key and value that the plugins cannot
    affect. This function never refuses a config that `load_config` would accept.

    Raises:
        UserError: For the first mistake found.
    """
    path = find_config(os.fspath(config_file), Path.cwd())
    if not path.is_file():
        return  # A pipe can be read only once, and `load_config` will need its text.
    layers, pairs = read_layers(path), pair_up(overrides)
    plugins = [plugin for layer in layers for plugin in layer.plugins] + plugins_in(pairs)
    if (left_to_plugins := names_used_by(plugins)) is None:
        return
    cfg = get_cfg()

    def can_check(key: str) -> bool:
        name = key.partition(".")[0].upper()
        if name in left_to_plugins or name == "PLUGINS":
            return False
        if name in cfg or not left_to_plugins:
            return True
        # The name is wrong. Unless it resembles a core name, the best suggestion may be a plugin's
        # key, so the error is left to `load_config`.
        nearest = difflib.get_close_matches(name, [*cfg, *left_to_plugins], 1, _TYPO_SIMILARITY)
        return bool(nearest) and nearest[0] in cfg

    for layer in layers:
        layer.tree = {key: value for key, value in layer.tree.items() if can_check(key)}
    merge_layers(cfg, layers)
    apply_overrides(cfg, [(key, value) for key, value in pairs if can_check(key)])
