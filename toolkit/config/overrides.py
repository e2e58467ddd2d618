"""`KEY VALUE` overrides from the command line."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from toolkit.utils import UserError, did_you_mean
from toolkit.utils.errors import Mistakes

from . import yaml_text
from .section import Section, declaration, find_key, is_component, merge, to_plain

_KEY_PATH = re.compile(r"[A-Za-z_][^\s=]*")
_STRUCTURED = ("component", "factors", "any")


def pair_up(words: Sequence[Any]) -> list[tuple[str, Any]]:
    """Return `(key, value)` pairs from words of the form `KEY VALUE` or `KEY=VALUE`."""
    pairs = []
    remaining = list(words)
    while remaining:
        key, equals, value = str(remaining.pop(0)).partition("=")
        if not _KEY_PATH.fullmatch(key):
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
        return yaml_text.parse(value, f"The value of {path}")
    return yaml_text.parse_tuple(yaml_text.Plain(value), path)


def apply_overrides(cfg: Section, pairs: Sequence[tuple[str, Any]]) -> None:
    mistakes = Mistakes()
    # Apply names before arguments. Changing a component's name drops its arguments, and that must
    # affect only the inherited ones, not those given on the same command line.
    for path, value in sorted(pairs, key=lambda pair: pair[0].upper().split(".").count("ARGS")):
        with mistakes.collect():
            _apply(cfg, path.split("."), value, "")
    mistakes.raise_all()


def _apply(node: Section, parts: list[str], value: object, prefix: str) -> None:
    name = find_key(node, parts[0]) or parts[0]
    current, rest = node.get(name), parts[1:]
    if rest and node.is_new_allowed() and isinstance(current, str):
        # A nested component, written as just its name.
        merge(node, {name: {"NAME": current}}, prefix)
        current = node[name]
    if rest and isinstance(current, Section):
        _apply(current, rest, value, f"{prefix}{name}.")
    elif rest and isinstance(current, tuple) and all(map(is_component, current)):
        entry = current[_position(current, rest[0], prefix + name)]
        inner = rest[1:] or ["NAME"]
        inner = inner if find_key(entry, inner[0]) else ["ARGS", *inner]
        _apply(entry, inner, value, f"{prefix}{name}.{rest[0]}.")
    elif rest[1:] and isinstance(current, tuple) and all(isinstance(e, dict) for e in current):
        merge(node, {name: _with_entry_changed(current, rest, value, prefix + name)}, prefix)
    elif rest and name in node:
        raise UserError(f"{prefix}{name} is a value, with no key {'.'.join(rest)} under it.")
    else:
        key = declaration(node, name)
        is_scalar = key is not None and not key.many and key.kind not in _STRUCTURED
        is_name = is_component(node) and name == "NAME"
        tree = value if is_scalar or is_name else parse_value(value, prefix + ".".join(parts))
        for part in reversed(rest):
            tree = {part: tree}
        merge(node, {name: tree}, prefix)


def _with_entry_changed(
    entries: tuple[Any, ...], parts: list[str], value: object, path: str
) -> Any:
    """Return a list of plain mappings with one value changed, in the entry of an index or NAME."""
    changed = to_plain(entries)
    holder = changed[_position(entries, parts[0], path)]
    for part in parts[1:-1]:
        key = find_key(holder, part) or part
        inner = holder.get(key, {})
        holder[key] = holder = inner if isinstance(inner, dict) else {"NAME": inner}
    holder[find_key(holder, parts[-1]) or parts[-1]] = parse_value(value, path)
    return changed


def _position(entries: Sequence[Mapping[str, Any]], selector: str, path: str) -> int:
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
