"""Reading and writing YAML.

Scalars are read as text, so that each config key can convert its value to its own type.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import yaml

from toolkit.utils import UserError, credentials

MAX_BYTES = 256_000  # in a file, and in all keys and values after aliases are expanded
MAX_DEPTH = 32
MAX_VALUES = 20_000  # after aliases are expanded

_FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_INT = re.compile(r"[-+]?(0|[1-9][0-9]{0,30})")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_SPECIAL_FLOATS = (".inf", "+.inf", "-.inf", ".nan")


class Plain(str):
    """A scalar that was written without quotes."""


def infer(text: str) -> Any:
    """Infer the value of an unquoted scalar of unknown type. `010`, `no` and dates stay text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INT.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    if text.lower() in _SPECIAL_FLOATS:
        return float(text.replace(".", ""))
    return str(text)


def parse(text: str, source: str) -> Any:
    """Parse one YAML document into dicts, lists and strings. An empty document gives None.

    `source` is the name that errors use for the document, such as its path.
    """
    # libyaml is ten times as fast, but PyYAML's own parser explains a mistake better.
    with contextlib.suppress(yaml.YAMLError, UnicodeError):
        return _Composer(yaml.parse(text, Loader=_FAST_LOADER), source).document()
    try:
        return _Composer(yaml.parse(text, Loader=yaml.SafeLoader), source).document()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cure = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if "\xa0" in text:
            number = text.count("\n", 0, text.index("\xa0")) + 1
            cure += f" Line {number} has a non-breaking space; replace it with a plain one."
        raise UserError(f"{source}{line}: not valid YAML: {error.problem}.{cure}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None


def parse_tuple(text: str, source: str) -> Any:
    """Parse a Python tuple, which is how Detectron2 spells a list. Other text is unchanged."""
    if not (text.startswith("(") and text.endswith(")")):
        return text
    brackets = {"(": "[", ")": "]"}
    listed = re.sub(r"""[()]|"[^"]*"|'[^']*'""", lambda part: brackets.get(part[0], part[0]), text)
    return parse(listed, f"The value of {source}")


class _Composer:
    """Builds values from parser events, enforcing the limits as it goes."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self.events = events
        self.source = source
        # For each anchor: its value, its numbers of values and characters, and its nesting depth.
        self.anchors: dict[str, tuple[Any, int, int, int]] = {}
        self.count = self.characters = self.deepest = 0

    def document(self) -> Any:
        documents = []
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self.value(next(self.events), depth=0)
                if value != "":
                    documents.append(value)
                if len(documents) > 1:
                    raise self.error(event, "a config is one document; remove the `---`")
        return documents[0] if documents else None

    def error(self, event: Any, problem: str) -> UserError:
        return UserError(f"{self.source}, line {event.start_mark.line + 1}: {problem}.")

    def charge(self, event: yaml.Event, count: int, characters: int, depth: int) -> None:
        self.count += count
        self.characters += characters
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise self.error(event, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self.count > MAX_VALUES:
            raise self.error(event, f"more than the limit of {MAX_VALUES:,} values, with aliases")
        if self.characters > MAX_BYTES:
            raise self.error(
                event, f"more than the limit of {MAX_BYTES:,} characters, with aliases"
            )

    def value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(event, f"*{event.anchor} names no anchor that is complete here")
            value, count, characters, height = self.anchors[event.anchor]
            self.charge(event, count, characters, depth + height)
            return value
        if event.tag is not None:
            raise self.error(event, f"tags are not allowed; remove {event.tag}")
        count_before, deepest_before, self.deepest = self.count, self.deepest, 0
        characters_before = self.characters
        self.charge(event, 1, len(getattr(event, "value", "")), depth)
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style else Plain(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(item, depth + 1) for item in self.children()]
        else:
            value = self.mapping(depth + 1)
        if event.anchor:
            sizes = self.count - count_before, self.characters - characters_before
            self.anchors[event.anchor] = (value, *sizes, self.deepest - depth)
        self.deepest = max(self.deepest, deepest_before)
        return value

    def children(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self.children():
            key = self.value(event, depth)
            if not isinstance(key, str):
                raise self.error(event, "a key must be plain text")
            if key in own:
                raise self.error(event, f"{key} is given twice; join the two into one")
            value = self.value(next(self.events), depth)
            if key.endswith(")") and value == "":
                raise self.error(event, "inside { }, write a list in [ ] and not in ( )")
            if key != "<<":
                own[str(key)] = value
                continue
            for mapping in value if isinstance(value, list) else [value]:
                if not isinstance(mapping, dict):
                    raise self.error(event, "`<<` takes a mapping or a list of mappings")
                merged = mapping | merged
        return merged | own


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    needs_quotes = infer(text) != text or text.startswith("(") or not text.isprintable()
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, '"' if needs_quotes else None)


_Dumper.add_representer(str, _represent_text)


def dump(tree: object, flow: bool = False) -> str:
    """Return YAML text for plain values. `parse` and `infer` read all but secrets back."""
    text = yaml.dump(
        credentials.hide_all(tree),
        Dumper=_Dumper,
        sort_keys=False,
        allow_unicode=True,
        default_flow_style=flow,
        width=999,
    )
    return text.removesuffix("...\n").strip() if flow else text
