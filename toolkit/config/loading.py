"""Loading a whole config, from a file and overrides or from a checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from toolkit.utils import Settings, StrPath

from .defaults import get_cfg
from .merging import merge_file, plugins_of, read_layers
from .node import CfgNode
from .plugins import installed_plugins
from .recipes import find_config
from .section import merge


def load_config(config_file: StrPath, overrides: Sequence[object] = ()) -> CfgNode:
    """Load a config from a file and overrides, and import the plugins that they name.

    The sources are applied in this order: the defaults, the plugins' keys, the `_BASE_` files, the
    file itself, and the overrides. Components' names and arguments are checked only later, when a
    run starts or the component is built.

    Args:
        config_file: The path or URL of a YAML file, the name of a recipe, or a run's folder.
        overrides: `[KEY, VALUE, ...]`, in which a pair may also be one string `KEY=VALUE`.

    Returns:
        The frozen config.

    Raises:
        UserError: If a file or plugin is not found, a file is not valid YAML, a key does not exist,
            or a value does not fit its key. The message lists every such key.
    """
    cfg = get_cfg()
    merge_file(cfg, config_file, overrides)
    cfg.freeze()
    return cfg


def check_early(config_file: str | Path, overrides: Sequence[object]) -> None:
    """Refuse a config's mistakes before the seconds that importing torch takes.

    A config that names plugins is only parsed, because importing a plugin may start threads, and
    the ranks or trials could then no longer be forked.
    """
    path = find_config(config_file)
    # A pipe can be read only once, and `load_config` will need its text.
    if path.is_file() and not plugins_of(read_layers(path).values(), overrides):
        load_config(path, overrides)


def config_from_saved(saved: Settings, trusted: Sequence[str] = ()) -> CfgNode:
    """Rebuild the config that is stored in a checkpoint, which may come from an untrusted source.

    Of the plugins that the stored config names, only installed ones are imported, besides the
    plugins in `trusted`. The keys of any other plugin are left out.
    """
    cfg = get_cfg()
    installed = [name for name in saved["PLUGINS"] if name in installed_plugins()]
    cfg.merge_from_list(["PLUGINS", [*installed, *trusted]])
    merge(cfg, _known_part({**saved, "PLUGINS": cfg.PLUGINS}, cfg))
    return cfg


def _known_part(tree: Mapping[str, Any], node: CfgNode) -> Settings:
    known = {}
    for name, value in tree.items():
        if name in node:
            closed = isinstance(node[name], CfgNode) and not node[name].is_new_allowed()
            known[name] = _known_part(value, node[name]) if closed else value
    return known
