"""The config reference, generated from the declarations. `make docs` writes it."""

from typing import Any

from toolkit.config import yaml_text
from toolkit.config.defaults import get_cfg
from toolkit.config.keys import Key
from toolkit.config.section import walk

_HEADER = """\
# Config reference

[Configs](configs.md) explains files, overrides, components and lengths, and each
[component](reference/components.md) has arguments of its own.
A key marked ↻ may change when a run is resumed.
"""
TABLE_HEAD = "| key | default | accepts | meaning |\n|---|---|---|---|\n"
_TYPE_NAMES = {bool: "bool", int: "int", float: "float", str: "text", "factors": "mapping"}


def render_reference() -> str:
    sections: dict[str, list[str]] = {}
    for path, _, _, key in walk(get_cfg()):
        row = key_row(path, key)
        is_top = "." not in path and path != "MODEL"
        sections.setdefault("General" if is_top else path.partition(".")[0], []).append(row)
    return _HEADER + "".join(
        f"\n## {title}\n\n{TABLE_HEAD}" + "\n".join(rows) + "\n" for title, rows in sections.items()
    )


def key_row(path: str, key: Key) -> str:
    """Return the Markdown table row of one key."""
    default: Any = key.default
    if key.kind == "component" and not key.many:
        default = default["NAME"]
    shown = yaml_text.dump(default, flow=True)
    mark = " ↻" if key.may_change else ""
    return f"| `{path}`{mark} | `{shown}` | {_accepts(key)} | {key.doc} |"


def _accepts(key: Key) -> str:
    if key.choices:
        return ", ".join(f"`{choice}`" for choice in key.choices)
    text = key.registry or _TYPE_NAMES.get(key.kind, key.kind)
    text += f" ≥ {key.minimum}" if key.minimum is not None else ""
    text += f", ≤ {key.maximum}" if key.maximum is not None else ""
    text += " or `auto`" if key.auto else ""
    return f"list of {text}" if key.many else text
