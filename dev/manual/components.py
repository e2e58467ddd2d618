"""The reference of registered components: an index, and a page for each registry."""

import importlib
import inspect
import textwrap
from typing import Any

from toolkit.cli.listing import signature
from toolkit.utils import Registry
from toolkit.utils.registry import owner

from .projects import projects

# Only the docstring is wanted. The heading and the signature are written as a config spells them.
_DOCSTRING_ONLY = """\
    options:
      show_root_heading: false
      show_root_toc_entry: false
      show_bases: false
      separate_signature: false
      members: false
      skip_local_inventory: true"""


def page_name(registry: Registry) -> str:
    return f"{registry.kind.replace(' ', '_')}.md"


def index() -> str:
    """Links to all components, under the kinds that `toolkit list` takes."""
    sections = []
    for registry in _registries():
        page = f"components/{page_name(registry)}"
        names = [f"[`{name}`]({page}#{_anchor(name)})" for name in _entries(registry)]
        names += [f"and {registry.others}"] if registry.others else []
        sections.append(f"## [{registry.kind}]({page})\n\n{', '.join(names)}\n")
    return "\n".join(sections)


def pages() -> dict[str, str]:
    """The Markdown of each registry's page, by its path on the site."""
    return {f"reference/components/{page_name(each)}": _page(each) for each in _registries()}


def _registries() -> list[Registry]:
    for package in ["toolkit.engine", *projects().values()]:
        importlib.import_module(package)
    return sorted(filter(_entries, Registry.instances), key=lambda each: each.kind.lower())


def _entries(registry: Registry) -> dict[str, Any]:
    """The entries that ship with the toolkit. The process may have registered others too."""
    families = [(f"{prefix}/NAME", entry) for prefix, entry in registry.families().items()]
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
    parts += [_section(name, entry) for name, entry in _entries(registry).items()]
    return "\n\n".join(parts) + "\n"


def _section(name: str, entry: Any) -> str:
    call = textwrap.fill(signature(name, entry), 80, subsequent_indent="    ")
    parts = [f"## `{name}` {{#{_anchor(name)}}}", f"```python\n{call}\n```"]
    parts += [
        f"Needs `PLUGINS: [{project}]`; see [the project](../../projects/{project}/README.md)."
        for project, package in projects().items()
        if package == _package(entry)
    ]
    return "\n\n".join([*parts, _description(getattr(entry, "func", entry))])


def _description(factory: Any) -> str:
    """A directive for mkdocstrings, or plain text for what mkdocstrings cannot find by name."""
    path = f"{factory.__module__}.{factory.__qualname__}"
    if not path.startswith("toolkit"):
        return f"This is `{path}`."
    if "<" in path:  # a lambda, or a function that was defined inside another
        return inspect.getdoc(factory) or ""
    return f"::: {path}\n{_DOCSTRING_ONLY}"


def _anchor(name: str) -> str:
    return name.lower().replace("/", "-")
