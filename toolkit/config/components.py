"""Building a component from `{NAME, ARGS}`, after checking `ARGS` against its signature."""

import collections.abc
import contextlib
import dataclasses
import enum
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from toolkit.utils import Registry, UserError, credentials, did_you_mean
from toolkit.utils.errors import Mistakes
from toolkit.utils.file_io import is_url
from toolkit.utils.registry import UnknownNameError, owner, signature_of

from . import keys
from .limits import Limits
from .node import CfgNode
from .plugins import plugin_that_offers
from .section import component, find_key, is_component, to_plain

_SCALARS: dict[Any, Callable[[Any], Any]] = {
    bool: keys.to_bool,
    int: keys.to_int,
    float: keys.to_float,
    str: keys.to_text,
    Path: lambda value: Path(keys.to_path(value)),
}
_SEQUENCES = (list, tuple, collections.abc.Sequence, collections.abc.Iterable)
_MAPPINGS = (dict, collections.abc.Mapping)


@dataclasses.dataclass
class Bound:
    """A component whose arguments passed the checks, ready to be built."""

    name: str
    factory: Callable[..., Any]
    arguments: dict[str, Any]
    key: str
    called_with: int = 0

    def build(self, offered: Mapping[str, Any]) -> Any:
        # A saved config lacks its tokens and passwords, so the component's defaults must serve.
        given = {
            name: value
            for name, value in self.arguments.items()
            if not credentials.has_mark(value) or is_url(value)
        }
        arguments, known = _build_nested(given, offered), parameters(self.factory)
        unfilled = [
            name
            for name, parameter in list(known.items())[: self.called_with]
            if parameter.default is parameter.empty and name not in {*offered, *arguments}
        ]
        is_the_callable = inspect.isfunction(self.factory) and 0 < len(unfilled) == self.called_with
        first = self.called_with if is_the_callable else 0
        for name, parameter in list(known.items())[first:]:
            if name in offered:
                arguments.setdefault(name, offered[name])
            elif name not in arguments and parameter.default is parameter.empty:
                raise UserError(
                    f"{self.name} needs the argument {name}. Set {self.key}.ARGS.{name}."
                )
        if is_the_callable:
            return functools.partial(self.factory, **arguments)
        try:
            return self.factory(**arguments)
        except ValueError as error:  # the usual way for a class to refuse an argument
            raise UserError(f"{self.key} ({self.name}): {error}") from error


def build_component(registry: Registry, spec: Any, key: str = "", /, **offered: Any) -> Any:
    """Check a component's arguments against its signature, and build it.

    Arguments are converted to the types that their parameters are annotated with. A `Path` is made
    absolute. An argument that is itself `{NAME, ARGS}` is built first, with the same offered
    values, unless its parameter is annotated `CfgNode`. Its name is looked up in the registry that
    the parameter is `Annotated` with, or else in `registry`, and then in all other registries.

    Args:
        registry: The registry in which to look up the name.
        spec: A name, or a mapping with `NAME` and optionally `ARGS`, such as `cfg.MODEL`.
        key: The dotted path of `spec` in the config, which errors show.
        **offered: Values for parameters that `ARGS` does not set. A value is passed only if the
            signature has a parameter of that name.

    Returns:
        What the registered class or function returns. A plain function that stands in for a
            callable, such as a loss, is returned with its `ARGS` bound.

    Raises:
        UserError: If the name is unknown, an argument is unknown, missing or of the wrong type, or
            the component raises a `ValueError`.
    """
    return bind(registry, spec, key or registry.kind).build(offered)


def parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters of `factory` that can be passed by name."""
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    found = signature_of(factory).parameters
    return {name: parameter for name, parameter in found.items() if parameter.kind in by_name}


def bind(registry: Registry, spec: Any, key: str) -> Bound:
    """Look up `spec` and check its arguments, without building anything."""
    spec = spec if is_component(spec) else component(CfgNode, spec, key)
    factory = look_up(registry, spec.NAME, key)
    known, arguments, mistakes = parameters(factory), {}, Mistakes()
    for written, value in spec.ARGS.items():
        name, path = find_key(known, written), f"{key}.ARGS.{written}"
        with mistakes.collect():
            if name is None and not takes_any_argument(factory):
                hint = did_you_mean(written, known, 30) or "It takes none."
                raise UserError(f"{key}.ARGS: {spec.NAME} has no argument {written!r}. {hint}")
            annotation = Any if name is None else _resolve(known[name].annotation, factory)
            try:
                arguments[name or written] = _convert(value, annotation, registry, path)
            except ValueError as error:
                shown = keys.shorten(to_plain(value))
                raise UserError(f"{path} is {shown}; {spec.NAME} expects {error}.") from None
    mistakes.raise_all()
    return Bound(spec.NAME, factory, arguments, key, registry.called_with)


def look_up(registry: Registry, name: str, key: str) -> Callable[..., Any]:
    try:
        return registry.get(name)
    except UnknownNameError as error:
        spellings = _other_spellings(registry, name, key)
        if spellings:
            cure = f"Write {' or '.join(spellings)}."
            raise UserError(f"{key}: There is no {registry.kind} named {name!r}. {cure}") from None
        plugin = plugin_that_offers(registry, name)
        if plugin:
            raise UserError(
                f"{key}: the {registry.kind} {name!r} is in the plugin {plugin}. "
                f"Add {plugin} to PLUGINS."
            ) from None
        raise UserError(f"{key}: {error} If it is yours, name its file in PLUGINS.") from error


def _other_spellings(registry: Registry, name: str, key: str) -> list[str]:
    """Return the ways to get a model such as `resnet18`: from a library, or by its depth."""
    spellings = []
    name = re.sub(r"[-_](?=\d+$)", "", name.lower())  # Papers write ResNet-50.
    for library in re.findall(r"(\w+)/NAME", registry.others):
        with contextlib.suppress(UserError):  # The library lacks the name, or is not installed.
            registry.get(f"{library}/{name}")
            spellings.append(f"{library}/{name}")
    deep = re.fullmatch(r"(\w+?)(\d+)", name)
    if deep and deep[1] in registry and "depth" in parameters(registry.get(deep[1])):
        spellings.append(f"{deep[1]} with {key}.ARGS.depth {deep[2]}")
    return spellings


def takes_any_argument(factory: Callable[..., Any]) -> bool:
    if inspect.isclass(factory) and factory.__init__.__module__ == "torch.nn.modules.module":
        return False  # nn.Module's own __init__ declares **kwargs, but accepts none
    return any(p.kind is p.VAR_KEYWORD for p in signature_of(factory).parameters.values())


def _resolve(annotation: object, factory: Callable[..., Any]) -> Any:
    """Evaluate an annotation that was postponed as text. Return Any if that is impossible."""
    if annotation is inspect.Parameter.empty:
        return Any
    module = sys.modules.get(owner(factory.__init__ if inspect.isclass(factory) else factory))
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    names = vars(module) if module else {}
    try:
        return typing.get_type_hints(holder, names, include_extras=True)["it"]
    except (NameError, TypeError, AttributeError):
        return Any


def _convert(value: object, annotation: object, registry: Registry, path: str) -> Any:
    """Convert `value` to the annotated type, or raise a ValueError that says what was expected."""
    origin, options = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is typing.Annotated:
        registry = next((extra for extra in options if isinstance(extra, Registry)), registry)
        converted = _convert(value, options[0], registry, path)
        limits = options[1]
        if isinstance(limits, Limits) and not limits.lowest <= converted <= limits.highest:
            raise ValueError(limits.expected)
        return converted
    if origin in (typing.Union, types.UnionType):
        return _convert_union(value, options, registry, path)
    if origin is typing.Literal:
        return _choose(value, {str(option): option for option in options})
    if origin is types.NoneType:
        return _choose(value, {"None": None})
    if origin in _SCALARS:
        return _SCALARS[origin](value)
    if origin is CfgNode:
        return value if isinstance(value, CfgNode) else component(CfgNode, value, path)
    if inspect.isclass(origin) and issubclass(origin, enum.Enum):
        return _choose(value, dict(origin.__members__))
    if origin in _SEQUENCES:
        return _convert_sequence(value, origin, options, registry, path)
    if origin in _MAPPINGS or (isinstance(value, Mapping) and not is_component(value)):
        if not isinstance(value, Mapping):
            raise ValueError("a mapping")
        key_type, item_type = options if origin in _MAPPINGS and options else (Any, Any)
        return {
            _convert(name, key_type, registry, path): _convert(item, item_type, registry, path)
            for name, item in value.items()
        }
    if is_component(value) or (isinstance(value, str) and origin not in (Any, object)):
        return _bind_nested(value, registry, path)
    if isinstance(value, tuple):
        return _convert_sequence(value, list, (), registry, path)
    return value


def _choose(value: object, options: dict[str, Any]) -> Any:
    name = find_key(options, str(value))
    if name is None:
        raise ValueError("null" if options == {"None": None} else f"one of {', '.join(options)}")
    return options[name]


def _convert_union(value: object, options: tuple[Any, ...], registry: Registry, path: str) -> Any:
    def misfit(option: object) -> int:
        """Rank the value's own type first, and classes that must be built as components last."""
        origin = typing.get_origin(option) or option
        if origin is type(value) or (origin in _SEQUENCES and isinstance(value, tuple)):
            return 0
        if origin in (types.NoneType, typing.Literal) or (origin is float and type(value) is int):
            return 1
        return 2 if origin in _SCALARS else 3

    expected = []
    for option in sorted(options, key=misfit):
        try:
            return _convert(value, option, registry, path)
        except ValueError as error:
            expected.append(str(error))
    raise ValueError(" or ".join(dict.fromkeys(expected)))


def _convert_sequence(
    value: object, origin: object, options: tuple[Any, ...], registry: Registry, path: str
) -> Any:
    items = value if isinstance(value, tuple) else (value,)
    if origin is not tuple or not options or options[-1] is Ellipsis:
        options = (options[0] if options else Any,) * len(items)
    if len(items) != len(options):
        raise ValueError(f"a list of {len(options)} values")
    converted = [
        _convert(item, option, registry, f"{path}.{index}")
        for index, (item, option) in enumerate(zip(items, options, strict=True))
    ]
    return tuple(converted) if origin is tuple else converted


def _bind_nested(value: Any, preferred: Registry, path: str) -> Bound:
    name = value if isinstance(value, str) else value.NAME
    if name in preferred:
        return bind(preferred, value, path)
    holders = [registry for registry in Registry.instances if name in registry]
    if len(holders) > 1:
        kinds = " and a ".join(registry.kind for registry in holders)
        raise UserError(
            f"{path}: {name!r} is both a {kinds}. Give the parameter the type "
            "Annotated[..., REGISTRY] to say which is meant."
        )
    return bind(holders[0] if holders else preferred, value, path)


def _build_nested(value: object, offered: Mapping[str, Any]) -> Any:
    if isinstance(value, Bound):
        return value.build(offered)
    if type(value) is dict:
        return {name: _build_nested(item, offered) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_build_nested(item, offered) for item in value)
    return value
