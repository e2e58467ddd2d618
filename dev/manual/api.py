"""The reference of public names: an index, and a page for each public module."""

import functools
import importlib
import itertools
from collections.abc import Iterator
from typing import Any

import griffe

from toolkit.utils import Registry

from . import components
from .docstrings import markdown
from .links import ROOT
from .projects import projects

_PACKAGES = "engine tasks data modeling solver evaluation checkpoint config testing cli utils"
_UTILS = "comm device events file_io pictures seeding tables"
_INTRODUCTION = """\
# Python API

A name is public, and keeps working in later versions, if it is in the `__all__` of one of these
modules. Import it from that module, as in `from toolkit.engine import fit`, because the files
behind the module may move. The config keys and the command line are public too.
"""
_LINE_LENGTH = 88


def public_modules() -> list[str]:
    """The modules whose `__all__` is the public API, those of the projects included."""
    return [
        *(f"toolkit.{name}" for name in _PACKAGES.split()),
        *(f"toolkit.utils.{name}" for name in _UTILS.split()),
        "toolkit.modeling.hub",
        *projects().values(),
    ]


def pages() -> dict[str, str]:
    """The Markdown of the index and of each module's page, by its path in `docs/`."""
    index, found = [_INTRODUCTION], {}
    for module in public_modules():
        page, members = f"api/{module}.md", _members(module)
        about = markdown(_source()[module].docstring)
        names = ", ".join(f"`{name}`" for name in members)
        index.append(f"## [`{module}`]({page})\n\n{about.splitlines()[0]}\n\n{names}\n")
        parts = [f"# `{module}`", about]
        for name, value in members.items():
            parts += _entry(module, name, value)
        found[f"reference/{page}"] = "\n\n".join(filter(None, parts)) + "\n"
    return {"reference/api.md": "\n".join(index), **found}


@functools.cache
def _source() -> griffe.ModulesCollection:
    """The parsed source, which has the annotations and defaults as their authors wrote them."""
    loader = griffe.GriffeLoader(search_paths=[ROOT, *ROOT.glob("projects/*/")])
    for package in ["toolkit", *projects().values()]:
        loader.load(package)
    return loader.modules_collection


def _members(module: str) -> dict[str, Any]:
    imported = importlib.import_module(module)
    return {name: getattr(imported, name) for name in sorted(imported.__all__, key=str.lower)}


def _entry(module: str, name: str, value: Any) -> Iterator[str]:
    yield f"## `{name}`"
    found = _source()[f"{module}.{name}"]
    if found.is_alias and not found.target_path.startswith("toolkit"):
        yield f"This is `{found.target_path}`."
        return
    if found.is_module and name in found.members:  # A function hides the module of its own name.
        found = found[name]
    if isinstance(value, Registry):
        yield f"The registry of each [{value.kind}](../{components.page_of(value)})."
    elif found.is_module:
        yield f"See [the module]({found.path}.md)."
        return
    else:
        yield _declaration(found)
    yield markdown(found.docstring)
    if found.is_class:
        for member in _documented_members(found, value):
            yield f"### `{name}.{member.name}`"
            yield _declaration(member)
            yield markdown(member.docstring)


def _documented_members(found: griffe.Class, value: type) -> list[Any]:
    """A class's members, with those from non-public bases, which have no entry of their own."""
    public = [each for module in public_modules() for each in _members(module).values()]
    bases = itertools.takewhile(lambda base: all(base is not p for p in public), value.__mro__[1:])
    inherited = {name for base in bases for name in vars(base)}
    members = [*found.members.values()]
    members += [member for name, member in found.inherited_members.items() if name in inherited]
    return [
        member
        for member in members
        if member.name == "__call__" or not member.name.startswith("_")
        if member.docstring
    ]


def _declaration(found: Any) -> str:
    if found.is_attribute:
        text = f"{found.name}: {found.annotation}" if found.annotation else found.name
        if found.value is not None and len(str(found.value)) < _LINE_LENGTH:
            text += f" = {found.value}"
    elif found.is_class:
        text = _call(f"class {found.name}", found.parameters, "")
        if found.bases:
            text += f"\n# a subclass of {', '.join(map(str, found.bases))}"
    else:
        text = _call(found.name, found.parameters, f" -> {found.returns}")
    return f"```python\n{text}\n```"


def _call(name: str, parameters: griffe.Parameters, ending: str) -> str:
    kinds, shown = griffe.ParameterKind, list[str]()
    for parameter in parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is kinds.keyword_only and not any(s.startswith("*") for s in shown):
            shown.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**", None: ""}.get(parameter.kind)
        text = f"{stars or ''}{parameter.name}"
        if parameter.annotation:
            text += f": {parameter.annotation}"
        if parameter.default is not None and not stars:
            text += f" = {parameter.default}"
        shown.append(text)
    line = f"{name}({', '.join(shown)}){ending}"
    if len(line) <= _LINE_LENGTH:
        return line
    return f"{name}(\n" + "".join(f"    {text},\n" for text in shown) + f"){ending}"
