"""Reading and writing YAML.

Scalars are read as text, so that each config key can convert its value to its own type.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from toolkit.utils import Settings, UserError, credentials

MAX_BYTES = 256_000  # in a file, and in all keys and values after aliases are expanded
MAX_DEPTH = 32
MAX_VALUES = 20_000  # after aliases are expanded

_FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_INT = re.compile(r"[-+]?(0|[1-9][0-9]{0,30})")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


class Plain(str):
    """A scalar that was written without quotes."""


def infer(text: str) -> Any:
    """Infer the value of an unquoted scalar of unknown type. `010`, `no` and dates stay text."""
    if _INT.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    if re.fullmatch(r"(?i)[-+]?\.inf|\.nan", text):
        return float(text.replace(".", ""))
    return _WORDS.get(text.lower(), str(text))


def parse(text: str, source: object, loader: Any = _FAST_LOADER) -> Any:
    """Parse one YAML document into dicts, lists and strings. An empty document gives None.

    `source` is what errors call the document, such as its path.
    """
    composer = _Composer(yaml.parse(text, loader))
    try:
        documents = [value for value in composer.values(depth=0) if value != ""]
    except yaml.MarkedYAMLError as error:
        # libyaml is ten times as fast, but PyYAML's own parser explains a mistake better.
        if loader is not yaml.SafeLoader:
            return parse(text, source, yaml.SafeLoader)
        line = error.problem_mark.line + 1 if error.problem_mark else composer.line
        cure = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        if "\xa0" in text:
            number = text.count("\n", 0, text.index("\xa0")) + 1
            cure += f" Line {number} has a non-breaking space; replace it with a plain one."
        raise UserError(f"{source}, line {line}: not valid YAML: {error.problem}.{cure}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source}, line {composer.line}: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise UserError(f"{source}: a config is one document; remove the `---`.")
    return documents[0] if documents else None


def parse_tuple(text: str, source: str) -> Any:
    """Parse a Python tuple, which is how Detectron2 spells a list. Other text is unchanged."""
    if not re.fullmatch(r"(?s)\(.*\)", text):
        return text
    brackets = {"(": "[", ")": "]"}
    listed = re.sub(r"""[()]|"[^"]*"|'[^']*'""", lambda part: brackets.get(part[0], part[0]), text)
    return parse(listed, f"The value of {source}")


class _Composer:
    """Builds values from the parser's events, and raises a ValueError at the first mistake.

    PyYAML's own composer would overflow the stack on deep nesting before a limit could be checked.
    """

    def __init__(self, events: Iterator[Any]) -> None:
        self.events = events
        self.sizes: list[tuple[int, int]] = []  # the length and the depth of each value so far
        self.anchors: dict[str, Any] = {}  # each one's value, depth and part of `sizes`
        self.line = 1
        self.characters = 0

    def values(self, depth: int) -> Iterator[Any]:
        """Yield each value up to the end of the current list, mapping or stream."""
        for event in self.events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            self.line = event.start_mark.line + 1
            if isinstance(event, yaml.NodeEvent):
                yield self.value(event, depth)

    def value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise ValueError(f"*{event.anchor} names no anchor that is complete here")
            value, own_depth, sizes = self.anchors[event.anchor]
            for length, level in sizes:
                self.count(length, level - own_depth + depth)
            return value
        if event.tag:
            raise ValueError(f"tags are not allowed; remove {event.tag}")
        first = len(self.sizes)
        self.count(len(getattr(event, "value", "")), depth)
        inner = self.values(depth + 1)
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style else Plain(event.value)
        else:
            value = list(inner) if isinstance(event, yaml.SequenceStartEvent) else _mapping(inner)
        self.anchors[event.anchor] = value, depth, self.sizes[first:]
        return value

    def count(self, length: int, depth: int) -> None:
        self.sizes.append((length, depth))
        self.characters += length
        if depth > MAX_DEPTH:
            raise ValueError(f"nested deeper than the limit of {MAX_DEPTH} levels")
        if len(self.sizes) > MAX_VALUES:
            raise ValueError(f"more than the limit of {MAX_VALUES:,} values, with aliases")
        if self.characters > MAX_BYTES:
            raise ValueError(f"more than the limit of {MAX_BYTES:,} characters, with aliases")


def _mapping(keys_and_values: Iterator[Any]) -> Settings:
    own = {}
    for key in keys_and_values:
        if not isinstance(key, str):
            raise ValueError("a key must be plain text")
        if key in own:
            raise ValueError(f"{key} is given twice; join the two into one")
        value = own[str(key)] = next(keys_and_values)
        if key.endswith(")") and value == "":
            raise ValueError("inside { }, write a list in [ ] and not in ( )")
    bases = own.pop("<<", [])
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, dict):
            raise ValueError("`<<` takes a mapping or a list of mappings")
        own = base | own
    return own


class _Dumper(yaml.SafeDumper):
    """Quotes every text that `infer` or `parse_tuple` would take for something else."""

    def represent_data(self, data: Any) -> yaml.Node:
        is_text = isinstance(data, str)
        if is_text and (infer(data) != data or data.startswith("(") or not data.isprintable()):
            return self.represent_scalar("tag:yaml.org,2002:str", data, '"')
        return super().represent_data(data)


def dump(tree: object, flow: bool = False) -> str:
    """Return YAML text for plain values. `parse` and `infer` read all but secrets back."""
    text = yaml.dump(
        credentials.hide_all(tree),  # In this copy nothing is shared, so no alias is written.
        Dumper=_Dumper,
        sort_keys=False,
        allow_unicode=True,
        default_flow_style=flow,
        width=999,
    )
    return text.removesuffix("...\n").strip() if flow else text
