"""`KEY VALUE` overrides from the command line."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from toolkit.utils import Settings, UserError, did_you_mean, find_key

from .section import Section, is_component, merge
from .yaml_text import Plain, parse, parse_tuple


def pair_up(words: Iterable[object]) -> list[tuple[str, Any]]:
    """Return `(key, value)` pairs from words of the form `KEY VALUE` or `KEY=VALUE`."""
    pairs = []
    remaining = list(words)
    while remaining:
        key, equals, value = str(remaining.pop(0)).partition("=")
        if not re.fullmatch(r"[A-Za-z_]\S*", key):
            raise UserError(
                f"{key!r} stands where a config key should. Overrides are KEY VALUE pairs; "
                "put a value that has spaces in quotes."
            )
        if not equals and not remaining:
            raise UserError(f"The override {key} has no value. Write {key} VALUE.")
        pairs.append((key, value if equals else remaining.pop(0)))
    return pairs


def parse_value(value: object, path: str) -> Any:
    """Parse command-line text as a list, a mapping, a quoted string or an unquoted scalar."""
    if not isinstance(value, str) or not value:
        return value
    if value[0] in "[{\"'":
        return parse(value, f"The value of {path}")
    return parse_tuple(Plain(value), path)


def apply_override(node: Section, path: str, value: object, prefix: str = "") -> None:
    """Set the value at the dotted `path` below `node`, whose own path is `prefix`."""
    first, _, rest = path.partition(".")
    name = find_key(node, first) or first
    current = node.get(name)
    key = node.declarations.get(name)
    if not rest or name not in node:
        # The text for a key of one simple value stays as it was typed.
        is_simple = key and not key.many and key.kind not in ("component", "factors", "any")
        if not (is_simple or (is_component(node) and name == "NAME")):
            value = parse_value(value, prefix + path)
        for part in reversed(path.split(".")[1:]):
            value = {part: value}
        merge(node, {name: value}, prefix)
    elif isinstance(current, Section):
        apply_override(current, rest, value, f"{prefix}{name}.")
    elif isinstance(current, str) and node.is_new_allowed():
        # This is a nested component, written as just its name.
        merge(node, {name: {"NAME": current}}, prefix)
        apply_override(node, path, value, prefix)
    elif isinstance(current, tuple) and all(isinstance(entry, dict) for entry in current):
        selector, _, inner = rest.partition(".")
        entries = list(current)
        index = _position(current, selector, prefix + name)
        entry = entries[index]
        if not is_component(entry):  # An entry of SOLVER.GROUPS is a plain mapping.
            if not inner:
                raise UserError(f"{prefix}{path} is a mapping. Set one of its keys.")
            entry = entries[index] = type(node)(entry, new_allowed=True)
        elif not find_key(entry, inner.partition(".")[0]):
            inner = f"ARGS.{inner}" if inner else "NAME"
        apply_override(entry, inner, value, f"{prefix}{name}.{selector}.")
        merge(node, {name: entries}, prefix)
    else:
        raise UserError(f"{prefix}{name} is a value, with no key {rest} under it.")


def _position(entries: Sequence[Settings], selector: str, path: str) -> int:
    """Return the position of the entry of a list that `selector`, an index or a name, picks."""
    if selector.isdecimal() and int(selector) < len(entries):
        return int(selector)
    names = [str(entry.get("NAME", "")) for entry in entries]
    found = [index for index, name in enumerate(names) if name.lower() == selector.lower()]
    if len(found) > 1:
        raise UserError(f"{path} has {selector} more than once. Choose by position, as {path}.0")
    if not found:
        hint = did_you_mean(selector, filter(None, names)) or f"It has {len(entries)} entries."
        raise UserError(f"{path} has no entry {selector}. {hint}")
    return found[0]
