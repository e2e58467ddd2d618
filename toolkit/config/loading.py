"""Loading a whole config, from a file and overrides or from a checkpoint."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import plugins
from .defaults import get_cfg
from .merging import add_plugins, merge_file, merge_overrides, plugins_in
from .node import CfgNode
from .overrides import pair_up
from .section import merge


def load_config(config_file: str | os.PathLike[str], overrides: Sequence[Any] = ()) -> CfgNode:
    """Load a config from a file and overrides, and import the plugins that they name.

    The sources are applied in this order: the defaults, the plugins' keys, the `_BASE_` files, the
    file itself, and the overrides. Components' names and arguments are checked only later, when a
    run starts or the component is built.

    Args:
        config_file: The path or URL of a YAML file, or the name of a recipe.
        overrides: `[KEY, VALUE, ...]`, in which a pair may also be one string `KEY=VALUE`.

    Returns:
        The frozen config.

    Raises:
        UserError: If a file or plugin is not found, a file is not valid YAML, a key does not exist,
            or a value does not fit its key.
    """
    cfg = get_cfg()
    # Load the plugins that the overrides name before merging the file, which may use their keys.
    merge_file(cfg, os.fspath(config_file), plugins_in(pair_up(overrides)))
    merge_overrides(cfg, overrides)
    cfg.freeze()
    return cfg


def config_from_saved(saved: Mapping[str, Any], trusted: Sequence[str] = ()) -> CfgNode:
    """Rebuild the config that is stored in a checkpoint, which may come from an untrusted source.

    Of the plugins that the stored config names, only installed ones are imported, besides the
    plugins in `trusted`. The keys of any other plugin are left out.
    """
    cfg = get_cfg()
    installed = plugins.installed_plugins()
    add_plugins(cfg, [name for name in saved["PLUGINS"] if name in installed])
    add_plugins(cfg, [plugins.canonical(name, Path.cwd()) for name in trusted])
    merge(cfg, _known_part({**saved, "PLUGINS": cfg.PLUGINS}, cfg))
    return cfg


def _known_part(tree: Mapping[str, Any], node: CfgNode) -> dict[str, Any]:
    known = {}
    for name, value in tree.items():
        if name in node:
            closed = isinstance(node[name], CfgNode) and not node[name].is_new_allowed()
            known[name] = _known_part(value, node[name]) if closed else value
    return known
