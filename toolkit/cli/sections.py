"""Reading the small YAML files that are not configs: sweep files and site files."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit.config import yaml_text
from toolkit.config.keys import is_missing, shorten
from toolkit.utils import UserError, did_you_mean
from toolkit.utils.file_io import read_text


def read_sections(path: Path, known: Sequence[str]) -> dict[str, Any]:
    """Return the file's non-empty top-level values, whose keys must be among `known`."""
    tree = yaml_text.parse(read_text(path, yaml_text.MAX_BYTES), str(path)) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} should hold `KEY: value` lines, with the keys {', '.join(known)}.")
    for written in as_mapping(tree, str(path)):
        if written.upper() not in known:
            raise UserError(f"{path}: there is no key {written}. {did_you_mean(written, known)}")
    return {name.upper(): value for name, value in tree.items() if not is_missing(value)}


def as_mapping(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{name} is {shorten(value)}; expected `key: value` lines under it.")
    for key, count in collections.Counter(map(str.upper, value)).items():
        if count > 1:
            raise UserError(f"{name}: {key} is given twice (keys ignore case); keep one.")
    return value
