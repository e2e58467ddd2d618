"""Reading the small YAML files that are not configs: sweep files and site files."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from toolkit.config import yaml_text
from toolkit.config.keys import is_missing, shorten
from toolkit.utils import Settings, UserError, did_you_mean, file_io


def read_sections(path: str | Path, known: Sequence[str]) -> Settings:
    """Return the file's non-empty top-level values, whose keys must be among `known`."""
    tree = as_mapping(
        yaml_text.parse(file_io.read_text(path, yaml_text.MAX_BYTES), path) or {}, path
    )
    for name in tree:
        if name.upper() not in known:
            raise UserError(f"{path}: there is no key {name}. {did_you_mean(name, known)}")
    return {name.upper(): value for name, value in tree.items() if not is_missing(value)}


def as_mapping(value: object, name: object) -> Settings:
    if not isinstance(value, dict):
        raise UserError(f"{name} is {shorten(value)}; expected `key: value` lines.")
    for key, count in Counter(map(str.upper, value)).items():
        if count > 1:
            raise UserError(f"{name}: {key} is given twice (keys ignore case); keep one.")
    return value
