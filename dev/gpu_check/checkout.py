"""Making the checkout importable by a Python in which nothing can be installed."""

import atexit
import importlib.metadata
import os
import shutil
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / ".gpu-wheels"


def is_installed(distribution: str) -> bool:
    return any(importlib.metadata.distributions(name=distribution))


def use_checkout() -> None:
    """Put the toolkit, its projects and the missing wheels on the path, for child processes too.

    A package that is already installed is used in place of its wheel.
    """
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    missing = [each for each in WHEELS.glob("*.whl") if not is_installed(each.name.split("-")[0])]
    if is_installed(project["name"]) and not missing:
        return
    site = Path(tempfile.mkdtemp(prefix="toolkit-site-"))
    atexit.register(shutil.rmtree, site, ignore_errors=True)
    for wheel in missing:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    plugins = project["entry-points"]["toolkit.plugins"]
    # The projects are found by their entry points, so write the record that an installation would.
    record = site / "train_toolkit-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
    lines = [
        line
        for group, points in project["entry-points"].items()
        for line in (f"[{group}]", *map("=".join, points.items()))
    ]
    (record / "entry_points.txt").write_text("\n".join(lines))
    folders = [str(each) for each in (ROOT, *(ROOT / "projects" / name for name in plugins), site)]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.getenv("PYTHONPATH")]))
