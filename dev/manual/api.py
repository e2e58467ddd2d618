"""The reference of public names: an index, and a page for each public module."""

import importlib
import inspect
import itertools
import sys
from typing import Any

from toolkit.utils import Registry

from .components import page_name
from .projects import projects

_PACKAGES = "engine tasks data modeling solver evaluation checkpoint config testing cli utils"
_UTILS = "comm device events file_io pictures seeding tables"


def public_modules() -> list[str]:
    """The modules whose `__all__` is the public API, those of the projects included."""
    return [
        *(f"toolkit.{name}" for name in _PACKAGES.split()),
        *(f"toolkit.utils.{name}" for name in _UTILS.split()),
        *projects().values(),
    ]


def index() -> str:
    """Links to all public names. The strict build fails if one of them was not rendered."""
    sections = []
    for module in public_modules():
        page = f"api/{module}.md"
        names = ", ".join(f"[`{name}`]({page}#{_path(module, name)})" for name in _members(module))
        sections.append(f"## [`{module}`]({page})\n\n{_doc(module).splitlines()[0]}\n\n{names}\n")
    return "\n".join(sections)


def pages() -> dict[str, str]:
    """The Markdown of each module's page, by its path on the site."""
    return {f"reference/api/{module}.md": _page(module) for module in public_modules()}


def _page(module: str) -> str:
    entries = [_entry(module, name, value) for name, value in _members(module).items()]
    return "\n\n".join([f"# `{module}`", _doc(module), *entries]) + "\n"


def _entry(module: str, name: str, value: Any) -> str:
    text = f"::: {_path(module, name)}"
    if inspect.isclass(value) and (inherited := _inherited_from_private_bases(value)):
        text += f"\n    options:\n      inherited_members: {inherited}"
    if isinstance(value, Registry):
        text += f"\n\nSee the registered [{value.kind} entries](../components/{page_name(value)})."
    return text


def _path(module: str, name: str) -> str:
    """Return the dotted path by which mkdocstrings finds a public name.

    If a module has the same name, as `fit.py` has, the path must lead into that module. Otherwise
    mkdocstrings would show the module in place of the function.
    """
    path = f"{module}.{name}"
    return f"{path}.{name}" if path in sys.modules else path


def _inherited_from_private_bases(cls: type) -> list[str]:
    """The members that `cls` inherits from non-public classes, which have no entry of their own."""
    public = [value for module in public_modules() for value in _members(module).values()]
    bases = itertools.takewhile(lambda base: not any(base is p for p in public), cls.__mro__[1:])
    ours = [base for base in bases if base.__module__.startswith("toolkit")]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_")})


def _doc(module: str) -> str:
    return inspect.getdoc(importlib.import_module(module)) or ""


def _members(module: str) -> dict[str, Any]:
    imported = importlib.import_module(module)
    return {name: getattr(imported, name) for name in sorted(imported.__all__, key=str.lower)}
