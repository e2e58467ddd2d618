"""Building a component from `{NAME, ARGS}`, after checking `ARGS` against its signature."""

import enum
import inspect
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from toolkit.utils import (
    Registry,
    Settings,
    UserError,
    credentials,
    did_you_mean,
    file_io,
    find_key,
    signature_of,
)
from toolkit.utils.errors import Mistakes
from toolkit.utils.registry import Factory, UnknownNameError, owner

from .keys import CONVERTERS, choose, shorten, to_path
from .limits import Limits
from .node import CfgNode
from .plugins import plugin_that_offers
from .section import component, is_component, to_plain

_SEQUENCES = (list, tuple, Sequence, Iterable)


@dataclass
class Bound:
    """A component whose arguments passed the checks, ready to be built."""

    name: str
    factory: Factory
    arguments: Settings
    key: str
    called_with: int = 0

    def build(self, offered: Settings) -> Any:
        known = parameters(self.factory)
        arguments = {name: offered[name] for name in known if name in offered}
        for name, value in self.arguments.items():
            # A saved config lacks its tokens and passwords, so the component's defaults must serve.
            if not credentials.has_mark(value) or file_io.is_url(value):
                arguments[name] = _build_nested(value, offered)
        missing = [n for n, p in known.items() if p.default is p.empty and n not in arguments]
        # A plain function is itself the callable, such as a loss, if the parameters that take the
        # call's arguments are left unfilled.
        count = self.called_with if inspect.isfunction(self.factory) else 0
        is_the_callable = 0 < count == sum(name in missing for name in list(known)[:count])
        if is_the_callable:
            missing = missing[count:]
        if missing:
            raise UserError(
                f"{self.name} needs the argument {missing[0]}. Set {self.key}.ARGS.{missing[0]}."
            )
        if is_the_callable:
            return partial(self.factory, **arguments)
        try:
            return self.factory(**arguments)
        except ValueError as error:  # This is the usual way for a class to refuse an argument.
            raise UserError(f"{self.key} ({self.name}): {error}") from error


def build_component(registry: Registry, spec: object, key: str = "", /, **offered: object) -> Any:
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


def parameters(factory: Factory) -> dict[str, inspect.Parameter]:
    """Return the parameters of `factory` that can be passed by name."""
    found = signature_of(factory).parameters.values()
    return {p.name: p for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def takes_any_argument(factory: Factory) -> bool:
    if inspect.isclass(factory) and owner(factory.__init__) == "torch.nn.modules.module":
        return False  # The `__init__` of nn.Module declares **kwargs, but accepts none.
    return any(p.kind is p.VAR_KEYWORD for p in signature_of(factory).parameters.values())


def bind(registry: Registry, spec: Any, key: str) -> Bound:
    """Look up `spec` and check its arguments, without building anything."""
    spec = spec if is_component(spec) else component(CfgNode, spec, key)
    factory = look_up(registry, spec.NAME, key)
    known = parameters(factory)
    arguments = {}
    mistakes = Mistakes()
    for written, value in spec.ARGS.items():
        name = find_key(known, written) or written
        path = f"{key}.ARGS.{written}"
        with mistakes:
            if name not in known and not takes_any_argument(factory):
                hint = did_you_mean(name, known, 30) or "It takes none."
                raise UserError(f"{key}.ARGS: {spec.NAME} has no argument {name!r}. {hint}")
            annotation = _annotation(factory, known[name]) if name in known else Any
            try:
                arguments[name] = _convert(value, annotation, registry, path)
            except ValueError as error:
                shown = shorten(to_plain(value))
                raise UserError(f"{path} is {shown}; {spec.NAME} expects {error}.") from None
    mistakes.raise_all()
    return Bound(spec.NAME, factory, arguments, key, registry.called_with)


def look_up(registry: Registry, name: str, key: str) -> Factory:
    try:
        return registry.get(name)
    except UnknownNameError as error:
        kind = registry.kind
        if spellings := " or ".join(_other_spellings(registry, name, key)):
            problem = f"There is no {kind} named {name!r}. Write {spellings}."
        elif plugin := plugin_that_offers(registry, name):
            problem = f"the {kind} {name!r} is in the plugin {plugin}. Add {plugin} to PLUGINS."
        else:
            raise UserError(f"{key}: {error} If it is yours, name its file in PLUGINS.") from error
    raise UserError(f"{key}: {problem}")


def _other_spellings(registry: Registry, name: str, key: str) -> Iterable[str]:
    """Yield the ways to get a model such as `resnet18`: from a library, or by its depth."""
    joined = re.sub(r"[-_](?=\d+$)", "", name.lower())  # Papers write ResNet-50.
    for library in re.findall(r"(\w+)/NAME", registry.others):
        for spelling in dict.fromkeys([name.lower(), joined]):
            with suppress(UserError):  # The library lacks the name, or is not installed.
                registry.get(f"{library}/{spelling}")
                yield f"{library}/{spelling}"
    deep = re.fullmatch(r"(\w+?)(\d+)", joined)
    if deep and deep[1] in registry and "depth" in parameters(registry.get(deep[1])):
        yield f"{deep[1]} with {key}.ARGS.depth {deep[2]}"


def _annotation(factory: Factory, parameter: inspect.Parameter) -> object:
    """Return a parameter's type, even if it is postponed as text, or Any if that is unknown."""
    function = factory.__init__ if inspect.isclass(factory) else factory
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        names = getattr(sys.modules.get(owner(function)), "__dict__", {})
        hint = get_type_hints(holder, names, include_extras=True)["it"]
    except (NameError, TypeError, AttributeError):
        return Any
    return Any if hint is parameter.empty else hint


def _convert(value: Any, annotation: object, registry: Registry, path: str) -> Any:
    """Convert `value` to the annotated type, or raise a ValueError that says what was expected."""
    origin = get_origin(annotation) or annotation
    options = get_args(annotation)
    if origin is Annotated:
        registry = next((extra for extra in options if isinstance(extra, Registry)), registry)
        result = _convert(value, options[0], registry, path)
        limits = options[1]
        if isinstance(limits, Limits) and not limits.lowest <= result <= limits.highest:
            raise ValueError(limits.expected)
        return result
    if origin in (Union, UnionType):
        expected = []
        for option in sorted(options, key=partial(_misfit, value)):
            try:
                return _convert(value, option, registry, path)
            except ValueError as error:
                expected.append(str(error))
        raise ValueError(" or ".join(dict.fromkeys(expected)))
    if origin is Literal:
        return choose(value, {str(option): option for option in options})
    if isinstance(origin, enum.EnumType):
        return choose(value, origin.__members__)
    if origin is NoneType:
        if str(value).lower() != "none":
            raise ValueError("null")
        return None
    if origin in CONVERTERS:
        return CONVERTERS[origin](value)
    if origin is Path:
        return Path(to_path(value))
    if origin is CfgNode:
        return value if isinstance(value, CfgNode) else component(CfgNode, value, path)
    if origin in (dict, Mapping):
        if not isinstance(value, Mapping):
            raise ValueError("a mapping")
        key_type, item_type = options or (Any, Any)
        return {
            _convert(name, key_type, registry, path): _convert(item, item_type, registry, path)
            for name, item in value.items()
        }
    if origin in _SEQUENCES:
        items = value if isinstance(value, tuple) else [value]
        if origin is not tuple or not options or options[-1] is Ellipsis:
            options = (options[:1] or (Any,)) * len(items)
        if len(items) != len(options):
            raise ValueError(f"a list of {len(options)} values")
        converted = [_convert(x, options[i], registry, f"{path}.{i}") for i, x in enumerate(items)]
        return tuple(converted) if origin is tuple else converted
    if is_component(value) or (isinstance(value, str) and origin not in (Any, object)):
        return bind(_registry_of(value, registry, path), value, path)
    if isinstance(value, Mapping | tuple):  # Components may be nested further down.
        return _convert(value, list if isinstance(value, tuple) else dict, registry, path)
    return value


def _misfit(value: object, option: object) -> int:
    """Rank the value's own type first, and classes that must be built as components last."""
    origin = getattr(option, "__origin__", option)  # For `Count`, this is `int`.
    if origin is type(value) or (origin in _SEQUENCES and isinstance(value, tuple)):
        return 0
    if origin in (NoneType, Literal) or (origin is float and type(value) is int):
        return 1
    return 2 if origin in (*CONVERTERS, Path) else 3


def _registry_of(nested: CfgNode | str, preferred: Registry, path: str) -> Registry:
    name = nested if isinstance(nested, str) else nested.NAME
    if name in preferred:
        return preferred
    holders = [registry for registry in Registry.instances if name in registry]
    if len(holders) > 1:
        kinds = " and a ".join(registry.kind for registry in holders)
        raise UserError(
            f"{path}: {name!r} is both a {kinds}. Give the parameter the type "
            "Annotated[..., REGISTRY] to say which is meant."
        )
    return holders[0] if holders else preferred


def _build_nested(value: object, offered: Settings) -> Any:
    if isinstance(value, Bound):
        return value.build(offered)
    if type(value) is dict:
        return {name: _build_nested(item, offered) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_build_nested(item, offered) for item in value)
    return value
