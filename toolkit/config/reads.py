"""Detecting keys that a user set but no code read."""

import secrets
from collections.abc import Collection
from typing import Any

from .section import Section, entries, keys_read, to_plain, walk


def track(cfg: Section, prefix: str = "", token: str = "") -> None:
    """Start to record which keys are read from `cfg`, and from any copy that is made of it."""
    token = token or secrets.token_hex(8)
    cfg.__dict__["read_mark"] = token, prefix
    for name, value in entries(cfg):
        if isinstance(value, Section) and not value.is_new_allowed():
            track(value, f"{prefix}{name}.", token)


def read_so_far(cfg: Section) -> set[str]:
    """Return the dotted paths of the keys that have been read since `track`."""
    return {path for token, path in list(keys_read) if token == cfg.read_mark[0]}


def peek(section: Section, name: str) -> Any:
    """Return a key's value without recording a read, for code that only reports the value."""
    return dict.__getitem__(section, name)


def mark_read(cfg: Section, paths: Collection[str]) -> None:
    keys_read.update((cfg.read_mark[0], path) for path in paths)


def unread(cfg: Section, read: Collection[str]) -> list[str]:
    """Return the keys that differ from their defaults and are not in `read`."""
    found = []
    for path, section, name, key in walk(cfg):
        value = to_plain(peek(section, name))
        # An empty value turns a feature off, so it is no mistake if nothing reads it.
        is_idle = (value or value is False) and path not in read
        if key.kind == "component" and not key.many:
            value = {"NAME": value["NAME"], "ARGS": value["ARGS"]}
            is_idle = value["NAME"] and f"{path}.NAME" not in read
        if is_idle and value != key.default and not key.situational:
            found.append(path)
    return found
