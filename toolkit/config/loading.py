"""A whole config: from a file and overrides, or from a checkpoint."""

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
    """The frozen config of a YAML file or a recipe's name, with `KEY VALUE` overrides."""
    cfg = get_cfg()
    # Plugins that the overrides name come before the file, which may use their keys.
    merge_file(cfg, os.fspath(config_file), plugins_in(pair_up(overrides)))
    merge_overrides(cfg, overrides)
    cfg.freeze()
    return cfg


def config_from_saved(saved: Mapping[str, Any], trusted: Sequence[str] = ()) -> CfgNode:
    """A config from one stored in a checkpoint, which may come from anyone.

    Of the plugins that it names, only installed entry points are imported, besides `trusted`. The
    keys of the others are left out.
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
