"""Turns docstrings in Google's style into Markdown."""

import textwrap

import griffe


def markdown(docstring: griffe.Docstring | None) -> str:
    """The text of a docstring, with a list for each section such as `Args`."""
    if docstring is None:
        return ""
    sections = docstring.parse(
        "google", returns_multiple_items=False, returns_named_value=False, warn_missing_types=False
    )
    return "\n\n".join(_section(section) for section in sections)


def _section(section: griffe.DocstringSection) -> str:
    title = section.title or section.kind.value.capitalize()
    match section.kind.value:
        case "text":
            return str(section.value)
        case "admonition":
            return f"{title}:\n\n{section.value.description}"
        case "returns" | "yields":
            return f"{title}: {section.value[0].description}"
    items = []
    for item in section.value:
        name = getattr(item, "name", item.annotation)  # An exception has only its type.
        items.append(f"- `{name}`: {textwrap.indent(item.description, '  ').lstrip()}")
    return f"{title}:\n\n" + "\n".join(items)
