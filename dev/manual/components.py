"""The reference of registered components: an index, and a page for each registry."""

import importlib
import textwrap
from typing import Any

import griffe

from toolkit.cli.listing import signature
from toolkit.utils import Registry
from toolkit.utils.registry import owner

from .docstrings import markdown
from .projects import projects

_INTRODUCTION = """\
# Components

A config chooses a [component](../configs.md#components) by `NAME` and gives it `ARGS`.
`toolkit list KIND` prints these too, with those of your own installed plugins.
"""


def page_of(registry: Registry) -> str:
    """The path of a registry's page in `docs/reference/`."""
    return f"components/{registry.kind.replace(' ', '_')}.md"


def pages() -> dict[str, str]:
    """The Markdown of the index and of each registry's page, by its path in `docs/`."""
    index, found = [_INTRODUCTION], {}
    for registry in _registries():
        names = [f"`{name}`" for name in _entries(registry)]
        if registry.others:
            names.append(f"and {registry.others}")
        index.append(f"## [{registry.kind}]({page_of(registry)})\n\n{', '.join(names)}\n")
        found[f"reference/{page_of(registry)}"] = _page(registry)
    return {"reference/components.md": "\n".join(index), **found}


def _registries() -> list[Registry]:
    for package in ["toolkit.engine", *projects().values()]:
        importlib.import_module(package)
    return sorted(filter(_entries, Registry.instances), key=lambda each: each.kind.lower())


def _entries(registry: Registry) -> dict[str, Any]:
    """The entries that ship with the toolkit. The process may have registered others too."""
    families = [(f"{prefix}/NAME", entry) for prefix, entry in registry.families.items()]
    ours = {"toolkit", "torch", *projects().values()}
    return {name: entry for name, entry in [*registry, *families] if _package(entry) in ours}


def _package(entry: Any) -> str:
    return owner(entry).partition(".")[0]


def _page(registry: Registry) -> str:
    parts = [
        f"# {registry.kind.capitalize()}",
        "Each signature shows what `ARGS` may set. It leaves out the arguments that "
        "[the toolkit fills in](../../configs.md#components).",
    ]
    if registry.others:
        parts.append(f"Besides the names below, a config may name {registry.others}.")
    first_with: dict[str, str] = {}
    for name, entry in _entries(registry).items():
        text = _description(getattr(entry, "func", entry))
        first = first_with.setdefault(text, name)
        if first != name and "\n" in text:  # Variants of one factory share a long description.
            text = f"See `{first}` above."
        parts.append(_section(name, entry, text))
    return "\n\n".join(parts) + "\n"


def _section(name: str, entry: Any, description: str) -> str:
    call = textwrap.fill(signature(name, entry), 80, subsequent_indent="    ")
    parts = [f"## `{name}`", f"```text\n{call}\n```"]
    parts += [
        f"Needs `PLUGINS: [{project}]`; see [the project](../../../projects/{project}/README.md)."
        for project, package in projects().items()
        if package == _package(entry)
    ]
    return "\n\n".join([*parts, description])


def _description(factory: Any) -> str:
    if not factory.__module__.startswith("toolkit"):
        return f"This is `{factory.__module__}.{factory.__qualname__}`."
    return markdown(griffe.Docstring(factory.__doc__ or ""))
