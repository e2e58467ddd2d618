"""The plugins and commands that this repository ships.

They are read from `pyproject.toml`, so that a reader's own installed plugins stay off the site.
"""

import functools
import tomllib

from .links import ROOT


@functools.cache
def _entry_points(group: str) -> dict[str, str]:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    return dict(settings["project"]["entry-points"][group])


def projects() -> dict[str, str]:
    """Each project's package, by the name that `PLUGINS` takes."""
    return _entry_points("toolkit.plugins")


def project_commands() -> list[str]:
    """The commands that the projects add to `toolkit`."""
    return list(_entry_points("toolkit.commands"))
