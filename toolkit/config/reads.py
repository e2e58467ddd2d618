"""Detecting keys that a user set but no code read."""

import secrets
from collections.abc import Collection
from typing import Any

from .section import READ_MARK, Section, default_of, is_component, keys_read, to_plain, walk


def track(cfg: Section, prefix: str = "", token: str = "") -> None:
    """Start to record which keys are read from `cfg`, and from any copy that is made of it."""
    token = token or secrets.token_hex(8)
    cfg.__dict__[READ_MARK] = token, prefix
    for name in cfg:
        value = peek(cfg, name)
        if isinstance(value, Section) and not value.is_new_allowed():
            track(value, f"{prefix}{name}.", token)


def read_so_far(cfg: Section) -> set[str]:
    """Return the dotted paths of the keys that have been read since `track`."""
    token = cfg.__dict__.get(READ_MARK, ("",))[0]
    return {path for owner, path in list(keys_read) if owner == token}


def peek(section: Any, name: str) -> Any:
    """Return a key's value without recording a read, for code that only reports the value."""
    return dict.__getitem__(section, name)


def mark_read(cfg: Section, paths: Collection[str]) -> None:
    keys_read.update((cfg.__dict__[READ_MARK][0], path) for path in paths)


def unread(cfg: Section, read: Collection[str]) -> list[str]:
    """Return the keys that differ from their defaults and are not in `read`."""
    found = []
    for path, section, name, key in walk(cfg):
        value = peek(section, name)
        plain = to_plain(value)
        # An empty value turns a feature off, so it is no mistake if nothing reads it.
        is_idle = (plain or plain is False) and path not in read
        if is_component(value):
            plain = {"NAME": plain["NAME"], "ARGS": plain["ARGS"]}
            is_idle = plain["NAME"] and f"{path}.NAME" not in read
        if is_idle and plain != default_of(section, name) and not key.situational:
            found.append(path)
    return found
