"""Checking every component that a config names, before anything is built."""

import os
from pathlib import Path
from typing import Any

from toolkit.utils import Registry, find_key
from toolkit.utils.errors import Mistakes

from .components import Bound, bind
from .keys import to_path
from .merging import follow_task
from .node import CfgNode
from .section import is_component, walk


def resolve_components(cfg: CfgNode) -> CfgNode:
    """Check the name and arguments of every component in `cfg`, and return a frozen copy.

    In the copy, the components' paths are absolute, so that the saved config works from any folder.
    """
    cfg = cfg.clone()
    mistakes = Mistakes()
    cfg.defrost()
    follow_task(cfg)  # The task may have been assigned in Python.
    registries = {registry.kind: registry for registry in Registry.instances}
    for path, section, name, key in walk(cfg):
        if key.kind != "component":
            continue
        registry = registries[key.registry]
        for index, spec in enumerate(section[name] if key.many else [section[name]]):
            is_path = os.sep in spec.NAME or "." in spec.NAME or os.path.exists(spec.NAME)
            with mistakes:
                if key.registry == "dataset" and spec.NAME not in registry and is_path:
                    dict.update(spec, NAME=os.path.abspath(os.path.expanduser(spec.NAME)))
                    images = find_key(spec.ARGS, "images")
                    if images and isinstance(spec.ARGS[images], str):
                        dict.__setitem__(spec.ARGS, images, to_path(spec.ARGS[images]))
                elif spec.NAME or key.many:
                    _pin_paths(spec, bind(registry, spec, f"{path}.{index}" if key.many else path))
    mistakes.raise_all()
    cfg.freeze()
    return cfg


def _pin_paths(written: Any, converted: object) -> Any:
    """Return `written`, with an absolute path for each argument that was converted to a Path."""
    if isinstance(converted, Path):
        return str(converted)
    if isinstance(converted, Bound) and is_component(written):
        for name, value in written.ARGS.items():
            argument = converted.arguments[find_key(converted.arguments, name) or name]
            dict.__setitem__(written.ARGS, name, _pin_paths(value, argument))
    elif isinstance(converted, list | tuple):
        items = written if isinstance(written, tuple) else (written,)
        pinned = tuple(map(_pin_paths, items, converted))
        return written if pinned == items else pinned
    return written
