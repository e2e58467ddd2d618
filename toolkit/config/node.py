"""The class of a config and of all its sections."""

import os
from collections.abc import Sequence
from typing import Any

from .merging import merge_file, merge_overrides
from .section import Section


class CfgNode(Section):
    """A config, or a section of one.

    Assigning to an existing key converts and checks the value. Assigning to a new key declares it,
    with the type of the value; `define` does the same with a description and limits. A section
    with the keys `NAME` and `ARGS` is a component. Lists are stored as tuples.
    """

    def merge_from_file(self, cfg_filename: str | os.PathLike[str]) -> None:
        """Merge a YAML file or a recipe, after its plugins' keys and its `_BASE_` files."""
        merge_file(self, os.fspath(cfg_filename))

    def merge_from_list(self, cfg_list: Sequence[Any]) -> None:
        """Merge overrides: `[KEY, VALUE, ...]`, in which a pair may also be `KEY=VALUE`."""
        merge_overrides(self, cfg_list)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), dict(dict.items(self)), self.__dict__)


def _restore(cls: type[CfgNode], items: dict[str, Any], attributes: dict[str, Any]) -> CfgNode:
    node = cls()
    dict.update(node, items)
    node.__dict__.update(attributes)
    return node
