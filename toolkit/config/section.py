"""The config tree: a yacs node whose keys have types, and which checks every change."""

import difflib
import os
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping
from typing import Any

from yacs.config import CfgNode as YacsNode

from toolkit.utils import Registry, Settings, UserError, did_you_mean, find_key
from toolkit.utils.errors import Mistakes

from . import yaml_text
from .hints import describe_unknown_key
from .keys import CONVERTERS, Key, is_missing, shorten

keys_read: set[tuple[str, str]] = set()
"""The token and the dotted path of each key that was read from a config that `reads` tracks."""


class Section(YacsNode):
    """The base class of `CfgNode`, with everything except the reading of files and overrides.

    The code that reads those is built on this class. Subsections have the class of their parent.
    """

    # Assigning an attribute would declare a key, so these are set through `__dict__`.
    declarations: dict[str, Key]
    is_sealed = False
    assigned = frozenset[str]()  # The keys that were set by assignment, and not by a merge.
    read_mark = ("", "")  # The token of `reads.track`, and this section's dotted path.

    def __init__(
        self,
        init_dict: Mapping[str, Any] | None = None,
        key_list: list[str] | None = None,
        new_allowed: bool = False,
    ) -> None:
        super().__init__(None, key_list, new_allowed)
        self.__dict__["declarations"] = {}
        for name, value in (init_dict or {}).items():
            self[name] = value

    def define(self, name: str, default: Any, doc: str, kind: Any = None, **limits: Any) -> None:
        """Declare a key in this section, with its default, description and limits.

        Args:
            name: The key's name, in capitals by convention.
            default: The default value. A list or tuple makes the key a list.
            doc: One or two sentences for the config reference.
            kind: The type of the value, or of a list's entries, if `default` does not show it:
                `bool`, `int`, `float`, `str`, `"path"` (which is made absolute) or `"length"` (such
                as `500`, `2ep` or `10%`).
            **limits: `minimum`, `maximum` and `choices` restrict the value. `auto=True` also
                accepts the word `auto`. `may_change=True` lets the value change when a run is
                resumed. `situational=True` is for a key that some runs have no use for: it turns
                off the warning that the key was set but never read.

        Raises:
            UserError: If `default` does not fit `kind` or the limits.
            TypeError: If `kind` or the name of a limit is unknown.
            AttributeError: If the config is frozen.
        """
        _refuse_if_frozen(self, name)
        many = isinstance(default, list | tuple)
        if kind is None:
            types = set(map(type, default if many else [default]))
            types = {float} if types == {int, float} else types
            kind = types.pop() if len(types) == 1 and types <= CONVERTERS.keys() else "any"
        if kind not in CONVERTERS:
            raise TypeError(f"kind must be one of {list(CONVERTERS)}, not {kind!r}")
        key = self.declarations[name] = Key(kind, doc, many, **limits)
        value = _convert(type(self), key, default, name)
        key.default = to_plain(value)
        dict.__setitem__(self, name, value)

    def define_component(
        self,
        name: str,
        default: object,
        doc: str,
        registry: Registry | str,
        may_change: bool = False,
    ) -> None:
        """Declare a key that names an entry of a registry, with the arguments to build it with.

        Args:
            name: The key's name.
            default: A component's name, or a mapping with `NAME` and optionally `ARGS`. A list or
                tuple of these makes the key a list of components.
            doc: One or two sentences for the config reference.
            registry: The registry in which the name is looked up, or that registry's `kind`.
            may_change: Whether the value may change when a run is resumed.

        Raises:
            UserError: If `default` does not have the form of a component.
            AttributeError: If the config is frozen.
        """
        kind = registry if isinstance(registry, str) else registry.kind
        self.define(name, default, doc, "component", registry=kind, may_change=may_change)

    def __getitem__(self, name: str) -> Any:
        token, prefix = self.read_mark
        if token:
            keys_read.add((token, f"{prefix}{name}"))
        return dict.__getitem__(self, name)

    # The methods of `dict` bypass `__getitem__`. With these, every read is recorded, even one by
    # `**section`.
    get: Callable[..., Any] = Mapping.get
    items: Callable[..., ItemsView[str, Any]] = Mapping.items
    values: Callable[..., Iterable[Any]] = Mapping.values

    def __iter__(self) -> Iterator[str]:
        return dict.__iter__(self)

    def __setitem__(self, name: str, value: object) -> None:
        _refuse_if_frozen(self, name)
        if name in self:
            merge(self, {name: value})
            self.__dict__["assigned"] = self.assigned | {name}
        elif self.is_sealed and difflib.get_close_matches(name.upper(), self, cutoff=0.8):
            raise UserError(f"There is no key {name}. {did_you_mean(name, self)}")
        elif isinstance(value, Section):
            dict.__setitem__(self, name, value)
        elif self.is_new_allowed():
            _merge_key(self, name, value, name)
        elif isinstance(value, Mapping):
            self[name] = type(self)(value)
        else:
            self.define(name, value, "")

    __setattr__ = __setitem__

    def __reduce__(self) -> tuple[object, ...]:
        # A copy must not go through the checks of assignment, nor count as reading every key.
        return type(self), (), (dict(entries(self)), self.__dict__)

    def __setstate__(self, state: tuple[dict[str, object], dict[str, object]]) -> None:
        dict.update(self, state[0])
        self.__dict__.update(state[1])

    def _immutable(self, is_immutable: bool) -> None:
        for node in sections(self):
            node.__dict__[self.IMMUTABLE] = is_immutable

    def merge_from_other_cfg(self, cfg_other: Mapping[str, object]) -> None:
        """Merge the values of another config, or of nested dicts, into this one.

        Args:
            cfg_other: The values to merge. Its keys must exist here, apart from those under `ARGS`.

        Raises:
            UserError: If a key does not exist, or a value does not fit its key.
            AttributeError: If the config is frozen.
        """
        merge(self, cfg_other)

    def dump(self) -> str:
        """Return the config as YAML text, which loads back to an equal config."""
        return yaml_text.dump(to_plain(self))

    __str__ = dump


def _refuse_if_frozen(node: Section, name: str) -> None:
    if node.is_frozen():
        raise AttributeError(f"Cannot set {name}: the config is frozen. Call defrost() first.")


# Looking at a config. None of these functions counts as reading a key.


def entries(tree: Settings) -> ItemsView[str, Any]:
    return dict.items(tree)


def sections(value: object) -> Iterator[Section]:
    """Yield every section at or below `value`, including the components in lists."""
    if isinstance(value, Section):
        yield value
        value = tuple(dict.values(value))
    if isinstance(value, tuple):
        for child in value:
            yield from sections(child)


def to_plain(value: object) -> Any:
    """Return `value` as plain dicts, lists and scalars."""
    if isinstance(value, dict):
        return {name: to_plain(item) for name, item in entries(value)}
    return list(map(to_plain, value)) if isinstance(value, list | tuple) else value


def flatten(tree: Mapping[str, object], prefix: str = "") -> Settings:
    """Return every value of `tree` under its dotted path.

    In a list of components, an entry's position is part of the path, as in `HOOKS.0.NAME`.
    """
    flat = {}
    for name, value in to_plain(tree).items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        path = f"{prefix}{name}"
        flat.update(flatten(value, f"{path}.") if isinstance(value, Mapping) else {path: value})
    return flat


def walk(node: Section, prefix: str = "") -> Iterator[tuple[str, Section, str, Key]]:
    """Yield the dotted path, section, name and declaration of every declared key below `node`."""
    for name, value in entries(node):
        if name in node.declarations:
            yield prefix + name, node, name, node.declarations[name]
        if isinstance(value, Section):
            yield from walk(value, f"{prefix}{name}.")


def changed_from_defaults(node: Section) -> Settings:
    """Return the smallest tree that gives `node` when it is merged into the defaults."""
    changed = {}
    for name, value in entries(node):
        key = node.declarations.get(name)
        plain = to_plain(value)
        if isinstance(value, Section) and not value.is_new_allowed():
            plain = changed_from_defaults(value)
            if key and key.default == {"NAME": plain["NAME"], "ARGS": plain.get("ARGS", {})}:
                plain = {part: plain[part] for part in plain if part not in ("NAME", "ARGS")}
        if plain != (key.default if key and not isinstance(value, Section) else {}):
            changed[name] = plain
    return changed


def is_component(value: object) -> bool:
    return isinstance(value, Section) and "NAME" in value and "ARGS" in value


# Changing a config


def component(kind: type[Section], value: object, path: str) -> Any:
    """Make a `{NAME, ARGS}` node of class `kind` from a name, or from a mapping with those keys."""
    node = kind()
    dict.update(node, NAME="", ARGS=kind(new_allowed=True))
    merge(node, value, f"{path}.")
    if not node.NAME and node.ARGS:
        raise UserError(f"{path} has ARGS but no NAME.")
    return node


def merge(node: Section, tree: object, prefix: str = "") -> None:
    """Merge a mapping, or a component's name, into `node`. Errors show its dotted path `prefix`."""
    if is_component(node) and isinstance(tree, str | os.PathLike) and not is_missing(tree):
        tree = {"NAME": tree}
    if not isinstance(tree, Mapping):
        found = "has no keys under it" if is_missing(tree) else f"is {shorten(tree)}"
        keys = f" such as {', '.join(list(node)[:3])}" if node else ""
        raise UserError(f"{prefix[:-1]} {found}; it is a section, which holds keys{keys}.")
    names = {written: find_key(node, written) or written for written in tree}
    merged = set()
    mistakes = Mistakes()
    # ARGS come last, because a new NAME drops the arguments of the old component.
    for written, name in sorted(names.items(), key=lambda pair: pair[1] == "ARGS"):
        path = prefix + name
        key = node.declarations.get(name)
        _refuse_if_frozen(node, path)
        with mistakes:
            if name not in node and not node.is_new_allowed():
                leaves = list(flatten({path: tree[written]})) or [path]
                raise UserError(describe_unknown_key(prefix, name, leaves, node))
            if name in merged:
                raise UserError(f"{prefix}{written} is given twice (keys ignore case); keep one.")
            merged.add(name)
            _merge_key(node, name, tree[written], path)
            if key and key.clears and node[name]:
                if key.clears in merged and node[key.clears]:
                    raise UserError(f"Give {prefix}{key.clears} or {path}, not both.")
                dict.__setitem__(node, key.clears, 0)
    mistakes.raise_all()


def _merge_key(node: Section, name: str, value: object, path: str) -> None:
    current = node.get(name)
    key = node.declarations.get(name)
    if is_component(node) and name == "NAME":
        chosen = Key(str).convert(value, path)
        if chosen.lower() != node.NAME.lower():
            dict.update(node, ARGS=type(node)(new_allowed=True))
        dict.update(node, NAME=chosen)
        return
    # An argument has no declared type, and may be text in parentheses, such as a pattern.
    if isinstance(value, yaml_text.Plain) and (key.many if key else "," in value):
        value = yaml_text.parse_tuple(value, path)
    # An argument is replaced, unless both it and the value are mappings of the same kind.
    is_alike = isinstance(value, Mapping) and (is_component(current) or "NAME" not in value)
    if isinstance(current, Section) and (is_alike or key or not node.is_new_allowed()):
        merge(current, value, f"{path}.")
    else:
        dict.__setitem__(node, name, _convert(type(node), key, value, path))


def _convert(kind: type[Section], key: Key | None, value: object, path: str) -> Any:
    """Return what a section of class `kind` stores for `value`.

    An argument has no `key`, and may be any plain value. A mapping with a `NAME` is a component.
    """
    if key:
        converted = key.convert(value, path)
        if key.kind != "component":
            return converted
        if not key.many:
            return component(kind, value, path)
        return tuple(component(kind, item, f"{path}.{i}") for i, item in enumerate(converted))
    if isinstance(value, list | tuple):
        return tuple(_convert(kind, None, item, f"{path}.{i}") for i, item in enumerate(value))
    if not isinstance(value, Mapping):
        return Key("any").convert(value, path)
    if "NAME" in value:
        return component(kind, value, path)
    section = kind(new_allowed=True)
    merge(section, value, f"{path}.")
    return section
