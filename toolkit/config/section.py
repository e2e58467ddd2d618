"""The config tree: a yacs node whose keys have types, and which checks every change."""

import difflib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from yacs.config import CfgNode as YacsNode

from toolkit.utils import Registry, UserError, did_you_mean
from toolkit.utils.errors import Mistakes

from . import yaml_text
from .hints import describe_unknown_key
from .keys import Key, is_missing, shorten

_KEYS = "__keys__"  # name -> Key
_DEFAULTS = "__defaults__"  # name -> plain default, for config_min.yaml and the reference
_SEALED = "__sealed__"
READ_MARK = "__read_mark__"  # set by `reads.track`: (its token, the section's dotted path)

keys_read: set[tuple[str, str]] = set()


class Section(YacsNode):
    """The base class of `CfgNode`, with everything except the reading of files and overrides.

    The code that reads those is built on this class. Subsections have the class of their parent.
    """

    def __init__(
        self,
        init_dict: Mapping[str, Any] | None = None,
        key_list: list[str] | None = None,
        new_allowed: bool = False,
    ) -> None:
        super().__init__(new_allowed=new_allowed)
        self.__dict__.update({_KEYS: {}, _DEFAULTS: {}, _SEALED: False})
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
        key = Key.like(default, kind, doc=doc, **limits)
        self._declare(name, key, key.convert(default, name))

    def define_component(
        self, name: str, default: Any, doc: str, registry: Registry | str, may_change: bool = False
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
        many = isinstance(default, list | tuple)
        key = Key("component", doc, many=many, registry=kind, may_change=may_change)
        self._declare(name, key, (_components if many else component)(type(self), default, name))

    def _declare(self, name: str, key: Key, value: object) -> None:
        self.refuse_if_frozen(name)
        self.__dict__[_KEYS][name] = key
        self.__dict__[_DEFAULTS][name] = to_plain(value)
        dict.__setitem__(self, name, value)

    def refuse_if_frozen(self, name: str) -> None:
        """Raise an AttributeError that names the key `name` if this section is frozen."""
        if self.is_frozen():
            raise AttributeError(f"Cannot set {name}: the config is frozen. Call defrost() first.")

    def __getitem__(self, name: str) -> Any:
        mark = self.__dict__.get(READ_MARK)
        if mark:
            keys_read.add((mark[0], f"{mark[1]}{name}"))
        return dict.__getitem__(self, name)

    def __iter__(self) -> Iterator[str]:
        # Overriding this makes `**section` call __getitem__, so that its reads are recorded too.
        return dict.__iter__(self)

    def get(self, name: str, default: Any = None) -> Any:
        """Return the value of the key `name`, or `default` if there is no such key."""
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        """Return the `(name, value)` pairs. Every key counts as read."""
        return {name: self[name] for name in self}.items()

    def values(self) -> Any:
        """Return the values. Every key counts as read."""
        return dict(self.items()).values()

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        self.refuse_if_frozen(name)
        if name in self:
            merge(self, {name: value})
        elif self.__dict__[_SEALED] and difflib.get_close_matches(name.upper(), self, cutoff=0.8):
            raise UserError(f"There is no key {name}. {did_you_mean(name, self)}")
        elif isinstance(value, Section):
            dict.__setitem__(self, name, value)
        elif self.is_new_allowed():
            dict.__setitem__(self, name, _open_value(type(self), value, name))
        elif isinstance(value, Mapping):
            dict.__setitem__(self, name, type(self)(value))
        else:
            self.define(name, value, "")

    def _immutable(self, is_immutable: bool) -> None:
        for node in _nodes(self):
            node.__dict__[self.IMMUTABLE] = is_immutable

    def merge_from_other_cfg(self, cfg_other: Mapping[str, Any]) -> None:
        """Merge the values of another config, or of nested dicts, into this one.

        Args:
            cfg_other: The values to merge. Its keys must exist here, apart from those under `ARGS`.

        Raises:
            UserError: If a key does not exist, or a value does not fit its key.
            AttributeError: If the config is frozen.
        """
        merge(self, cfg_other)

    def dump(self, **kwargs: Any) -> str:
        """Return the config as YAML text, which loads back to an equal config.

        Args:
            **kwargs: Ignored. They are accepted because yacs's method takes them.
        """
        return yaml_text.dump(to_plain(self))

    def __str__(self) -> str:
        return self.dump()


def _nodes(value: object) -> Iterator[Section]:
    if isinstance(value, Section):
        yield value
        value = tuple(dict.values(value))
    if isinstance(value, tuple):
        for child in value:
            yield from _nodes(child)


def seal(cfg: Section) -> None:
    """From now on, refuse to assign to a new name that is close to an existing key, as a typo."""
    for node in _nodes(cfg):
        node.__dict__[_SEALED] = not node.is_new_allowed()


def _entries(tree: Mapping[str, Any]) -> Any:
    """Return the items of `tree` without recording its keys as read."""
    return dict.items(tree) if isinstance(tree, Section) else tree.items()


def to_plain(value: object) -> Any:
    """Return `value` as plain dicts, lists and scalars."""
    if isinstance(value, Mapping):
        return {name: to_plain(item) for name, item in _entries(value)}
    return [to_plain(item) for item in value] if isinstance(value, list | tuple) else value


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return every value of `tree` under its dotted path.

    In a list of components, an entry's position is part of the path, as in `HOOKS.0.NAME`.
    """
    flat: dict[str, Any] = {}
    for name, value in _entries(tree):
        if isinstance(value, list | tuple) and value and all(isinstance(v, Mapping) for v in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = to_plain(value)
    return flat


def declaration(node: Section, name: str) -> Key | None:
    """Return the declaration of a key, or None for a plain section or a component's argument."""
    return node.__dict__[_KEYS].get(name)


def default_of(node: Section, name: str) -> Any:
    return node.__dict__[_DEFAULTS][name]


def walk(node: Section, prefix: str = "") -> Iterator[tuple[str, Section, str, Key]]:
    """Yield the dotted path, section, name and declaration of every declared key below `node`."""
    for name, value in _entries(node):
        key = declaration(node, name)
        if key is not None:
            yield prefix + name, node, name, key
        if isinstance(value, Section):
            yield from walk(value, f"{prefix}{name}.")


def changed_from_defaults(node: Section) -> dict[str, Any]:
    """Return the smallest tree that gives `node` when it is merged into the defaults."""
    changed = {}
    for name, value in _entries(node):
        key, plain = declaration(node, name), to_plain(value)
        if key is not None and is_component(value):
            chosen = {part: plain[part] for part in ("NAME", "ARGS")}
            plain = {} if chosen == default_of(node, name) else chosen
            plain = {k: v for k, v in plain.items() if v != {}} | changed_from_defaults(value)
        elif key is None and is_component(node) and name in ("NAME", "ARGS"):
            continue
        elif isinstance(value, Section) and not value.is_new_allowed():
            plain = changed_from_defaults(value)
        elif key is not None and plain == default_of(node, name):
            continue
        if plain != {} or not isinstance(value, Section):
            changed[name] = plain
    return changed


def is_component(value: object) -> bool:
    return isinstance(value, Section) and "NAME" in value and "ARGS" in value


def component(kind: type[Section], value: object, path: str = "A component") -> Any:
    """Make a `{NAME, ARGS}` node of class `kind` from a name, or from a mapping with those keys."""
    node = kind()
    dict.update(node, NAME="", ARGS=kind(new_allowed=True))
    _merge_section(node, value, f"{path}.")
    if not node.NAME and node.ARGS:
        raise UserError(f"{path} has ARGS but no NAME.")
    return node


def _components(kind: type[Section], value: object, path: str) -> tuple[Section, ...]:
    if is_missing(value):
        raise UserError(f"{path} has no value; write [] for an empty list.")
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(component(kind, item, f"{path}.{index}") for index, item in enumerate(items))


def _open_value(kind: type[Section], value: object, path: str) -> Any:
    """Convert the value of an undeclared key, such as an argument, which may be any plain value.

    A mapping with a `NAME` becomes a nested component.
    """
    if isinstance(value, Mapping):
        if "NAME" in value:
            return component(kind, value, path)
        node = kind(new_allowed=True)
        merge(node, value, f"{path}.")
        return node
    if isinstance(value, list | tuple):
        return tuple(_open_value(kind, item, f"{path}.{index}") for index, item in enumerate(value))
    return Key("any").convert(value, path)


def find_key(node: Mapping[str, Any], name: str) -> str | None:
    """Return the key of `node` that equals `name`, preferring the same case, or None."""
    if name in node:
        return name
    return next((known for known in node if known.lower() == name.lower()), None)


def merge(node: Section, tree: Mapping[str, Any], prefix: str = "") -> None:
    """Merge `tree` into `node`. `prefix` is the node's dotted path, which errors show."""
    resolved: dict[str, Any] = {}
    mistakes = Mistakes()
    for written, value in tree.items():
        node.refuse_if_frozen(prefix + written)
        name = find_key(node, written)
        with mistakes.collect():
            if name is None and not node.is_new_allowed():
                raise UserError(describe_unknown_key(prefix, written, value, node))
            if (name or written) in resolved:
                raise UserError(f"{prefix}{written} is given twice (keys ignore case); keep one.")
            resolved[name or written] = value
    if is_component(node) and "NAME" in resolved:
        with mistakes.collect():
            _rename(node, resolved.pop("NAME"), prefix)
    for name, value in resolved.items():
        with mistakes.collect():
            _merge_key(node, name, value, prefix + name)
    mistakes.raise_all()
    for name in resolved:
        key = declaration(node, name)
        if key is not None and key.clears and node[name]:
            if key.clears in resolved and node[key.clears]:
                raise UserError(f"Give {prefix}{name} or {prefix}{key.clears}, not both.")
            dict.__setitem__(node, key.clears, 0)


def _rename(node: Section, value: object, prefix: str) -> None:
    name = Key(str).convert(value, f"{prefix}NAME")
    if name.lower() != node.NAME.lower():  # the old arguments belong to the old component
        dict.__setitem__(node, "ARGS", type(node)(new_allowed=True))
    dict.__setitem__(node, "NAME", name)


def _merge_key(node: Section, name: str, value: object, path: str) -> None:
    current, key = node.get(name), declaration(node, name)
    is_argument = key is None and node.is_new_allowed()
    # An argument has no declared type, and may be text in parentheses, such as a pattern.
    if isinstance(value, yaml_text.Plain) and (key.many if key else "," in value):
        value = yaml_text.parse_tuple(value, path)
    # An argument is replaced, unless both it and the value are mappings of the same kind.
    is_alike = isinstance(value, Mapping) and (is_component(current) or "NAME" not in value)
    if isinstance(current, Section) and (is_alike or not is_argument):
        _merge_section(current, value, f"{path}.")
    elif key is None:
        dict.__setitem__(node, name, _open_value(type(node), value, path))
    elif key.kind == "component":
        dict.__setitem__(node, name, _components(type(node), value, path))
    else:
        dict.__setitem__(node, name, key.convert(value, path))


def _merge_section(section: Section, value: object, prefix: str) -> None:
    if is_component(section) and isinstance(value, str | os.PathLike) and not is_missing(value):
        value = {"NAME": value}
    if not isinstance(value, Mapping):
        found = "has no keys under it" if is_missing(value) else f"is {shorten(value)}"
        keys = f" such as {', '.join(list(section)[:3])}" if section else ""
        raise UserError(f"{prefix[:-1]} {found}; it is a section, which holds keys{keys}.")
    merge(section, value, prefix)
