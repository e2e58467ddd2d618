"""The reference of the config keys that the projects add."""

from toolkit.config import CfgNode, get_cfg
from toolkit.config.merging import add_plugins
from toolkit.config.section import walk

from .config_reference import TABLE_HEAD, key_row
from .projects import projects

_INTRODUCTION = """\
# The projects' keys

A project adds these keys to [the core's](../config_reference.md) when `PLUGINS` names it, as its
recipes do. HSIVI also has the keys of diffusion. A key marked ↻ may change when a run is resumed.
"""


def page() -> str:
    """A table for each project that has keys. Keys taken from an earlier project are left out."""
    shown = set(_rows(get_cfg()))
    sections = [_INTRODUCTION]
    for project in projects():
        cfg = get_cfg()
        add_plugins(cfg, [project])
        if rows := [row for row in _rows(cfg) if row not in shown]:
            shown.update(rows)
            heading = f"## {project}\n\nSee [the project](../../projects/{project}/README.md)."
            sections.append(f"{heading}\n\n{TABLE_HEAD}" + "\n".join(rows) + "\n")
    return "\n".join(sections)


def _rows(cfg: CfgNode) -> list[str]:
    return [key_row(path, key) for path, _, _, key in walk(cfg)]
