"""The rules of the layout: who imports whom, and what is public."""

import ast
import graphlib
import importlib
import itertools
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from toolkit.cli.main import COMMANDS

ROOT = Path(__file__).parents[1]
LAYERS = [
    "utils",
    "config",
    "runs",
    "data modeling solver evaluation checkpoint launch",
    "tasks",
    "engine",
    "testing",
    "cli",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
PUBLIC_UTILS = ["comm", "device", "events", "file_io", "pictures", "seeding", "tables"]
INTERNAL = ["runs", "launch"]
PUBLIC = [f"toolkit.{name}" for name in LEVEL if name not in INTERNAL]
PUBLIC += [f"toolkit.utils.{name}" for name in PUBLIC_UTILS]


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
                if module == "toolkit.checkpoint.migrations":
                    continue  # It upgrades configs too, and imports only `utils` and its siblings.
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


CORE = sorted((ROOT / "toolkit").rglob("*.py"))
SOURCES = [*CORE, *ROOT.glob("tools/*.py"), *ROOT.glob("projects/*/toolkit_*/**/*.py")]


def file_of(module):
    path = ROOT.joinpath(*module.split("."))
    return next(
        (each for each in (path.with_suffix(".py"), path / "__init__.py") if each in CORE), None
    )


def test_no_files_import_each_other_in_a_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = {
        path: {file_of(f"{module}.{name}") or file_of(module) for module, name in imports(path)}
        - {None}
        for path in CORE
    }
    assert ROOT / "toolkit/engine/loop.py" in graph[ROOT / "toolkit/engine/trainer.py"]
    graphlib.TopologicalSorter(graph).prepare()
    engine = ROOT / "toolkit/engine"
    importers = [path for path in CORE if engine / "trainer.py" in graph[path]]
    assert importers == [engine / "__init__.py", engine / "fitting/trainer.py"]


def private_reaches(tree):
    # These are of the standard library.
    documented = {"_replace", "_asdict", "_fields", "_exit", "_getframe", "_current_frames"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            own = ast.unparse(node.value) in ("self", "cls", "super()")
            if not own and node.attr not in documented:
                yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom) and re.search(
            r"[. ]_[^_]", ast.unparse(node)
        ):
            yield ast.unparse(node)


def test_only_torch_compat_reaches_into_private_names():
    found = {path.name: list(private_reaches(ast.parse(path.read_text()))) for path in SOURCES}
    reaching = [path for path in SOURCES if any(private_reaches(ast.parse(path.read_text())))]
    assert reaching == [ROOT / "toolkit/utils/torch_compat.py"], [found[p.name] for p in reaching]


def test_only_the_device_layer_asks_for_a_kind_of_device():
    asking = re.compile(
        r"""torch\.(backends\.)?(cuda|cudnn|mps|accelerator)\.|is_cuda|\.type [=!]="""
    )
    found = [path for path in SOURCES if asking.search(path.read_text())]
    # The stand-in is a device itself, and has to recognise its own tensors.
    assert [path.name for path in found if "stand_in" not in path.parts] == ["device.py"]


def test_every_dependency_has_a_floor():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [
        *project["dependencies"],
        *itertools.chain(*project["optional-dependencies"].values()),
    ]
    assert [each for each in listed if ">=" not in each and project["name"] not in each] == []
