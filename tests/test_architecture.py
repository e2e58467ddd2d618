"""The rules of the layout: who imports whom, and what is public."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from toolkit.cli.main import COMMANDS

ROOT = Path(__file__).parents[1]
LAYERS = [
    "utils",
    "config",
    "data modeling solver evaluation checkpoint",
    "tasks",
    "engine",
    "testing",
    "cli",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
PUBLIC_UTILS = ["comm", "device", "events", "file_io", "pictures", "seeding"]
PUBLIC = [f"toolkit.{name}" for name in LEVEL] + [f"toolkit.utils.{name}" for name in PUBLIC_UTILS]


def imports(path):
    """The (module, name) of each import, with relative ones resolved."""
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = ".".join([*base, *filter(None, [node.module])])
            yield from ((module, alias.name) for alias in node.names)


def test_imports_point_only_leftwards():
    wrong = []
    for own, level in LEVEL.items():
        for path in (ROOT / "toolkit" / own).rglob("*.py"):
            for module, name in imports(path):
                top, other, *_ = [*module.split("."), name]
                if top.startswith("toolkit_") or (
                    top == "toolkit" and other != own and LEVEL.get(other, -1) >= level
                ):
                    wrong.append(f"{path} imports {module}")
    assert not wrong


def test_projects_use_only_the_public_api():
    sources = [path for path in (ROOT / "projects").rglob("*.py") if "build" not in path.parts]
    assert len(sources) > 20
    wrong = []
    for path in sources:
        used = [(m, name) for m, name in imports(path) if m.partition(".")[0] == "toolkit"]
        for node in ast.walk(ast.parse(path.read_text())):
            owner = getattr(getattr(node, "value", None), "id", None)
            if isinstance(node, ast.Attribute) and ("toolkit.utils", owner) in used:
                used += [(f"toolkit.utils.{owner}", node.attr)] if owner in PUBLIC_UTILS else []
        for module, name in used:
            public = module in PUBLIC and name in importlib.import_module(module).__all__
            if not (public or f"{module}.{name}" in PUBLIC):
                wrong.append(f"{path} uses {module}.{name}")
    assert not wrong


@pytest.mark.parametrize("module", PUBLIC)
def test_public_names_exist(module):
    imported = importlib.import_module(module)
    assert imported.__all__ and all(hasattr(imported, name) for name in imported.__all__)


def test_help_does_not_import_torch():
    script = f"""
import contextlib, sys
from toolkit.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    assert "torch" not in sys.modules, command
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("usage: toolkit") == len(COMMANDS)
