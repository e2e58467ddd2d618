"""The generated reference misses nothing, and links out of docs/ are given a place on the site.

`make docs` then proves that each name was rendered, because the indexes link to every anchor.
"""

import ast
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dev.manual import links, reference
from toolkit.cli.main import COMMANDS
from toolkit.config import get_cfg
from toolkit.config.merging import add_plugins
from toolkit.config.section import walk

ROOT = Path(__file__).parents[1]
PROJECTS = sorted(path.parent.name for path in ROOT.glob("projects/*/README.md"))


def page(name):
    return reference.fill_in((ROOT / "docs" / "reference" / name).read_text())


@pytest.fixture(scope="module")
def generated():
    return reference.generated_pages()


def declared_names(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    return []


def test_every_public_name_is_in_the_reference(generated):
    files = {f"toolkit.{path.parent.name}": path for path in ROOT.glob("toolkit/*/__init__.py")}
    del files["toolkit.runs"], files["toolkit.launch"]  # These are internal.
    files |= {f"toolkit.utils.{path.stem}": path for path in ROOT.glob("toolkit/utils/[a-z]*.py")}
    files |= {path.parent.name: path for path in ROOT.glob("projects/*/toolkit_*/__init__.py")}
    names = [(module, name) for module, path in files.items() for name in declared_names(path)]
    assert len(names) > 150
    index = page("api.md")
    for module, name in names:
        is_also_a_file = ROOT.joinpath(*module.split("."), f"{name}.py").exists()
        path = f"{module}.{name}.{name}" if is_also_a_file else f"{module}.{name}"
        assert f"\n::: {path}\n" in generated[f"reference/api/{module}.md"]
        assert f"#{path})" in index


def test_every_listed_component_is_in_the_reference(generated):
    listing = subprocess.check_output([sys.executable, "-m", "toolkit", "list"], text=True)
    sections = re.findall(r"^(\S.*):\n((?:  .*\n)+)", listing, re.MULTILINE)
    listed = [
        (kind.replace(" ", "_"), name)
        for kind, entries in sections
        for name in re.findall(r"^  (\S+?)\(", entries, re.MULTILINE)
    ]
    assert len(listed) > 100
    index = page("components.md")
    for kind, name in listed:
        assert f"## `{name}`" in generated[f"reference/components/{kind}.md"]
        assert f"[`{name}`](components/{kind}.md#" in index


@pytest.mark.parametrize("project", PROJECTS)
def test_every_key_of_a_project_is_in_the_reference(project):
    core, cfg = {path for path, *_ in walk(get_cfg())}, get_cfg()
    add_plugins(cfg, [project])
    tables = page("project_keys.md")
    assert [
        path for path, *_ in walk(cfg) if path not in core and f"| `{path}`" not in tables
    ] == []


def test_every_command_is_in_the_reference():
    points = importlib.metadata.distribution("train-toolkit").entry_points
    text = page("commands.md")
    for name in [*COMMANDS, *points.select(group="toolkit.commands").names]:
        assert f"## `toolkit {name}`\n\n```text\nusage: toolkit {name} " in text


@pytest.mark.parametrize(
    ("source", "written", "on_the_site"),
    [
        ("docs/fit.md", "configs.md#values", "configs.md#values"),
        ("docs/fit.md", "../projects/knn", "projects/knn/README.md"),
        ("docs/how_to/cluster.md", "../../setup.py", "../source/setup.py.md"),
        ("projects/knn/README.md", "../../docs/data.md#folders", "../../data.md#folders"),
        ("projects/knn/README.md", "neighbours.png", "neighbours.png"),
        ("README.md", "docs/fit.md", "../fit.md"),
        ("docs/fit.md", "../missing.py", "../missing.py"),
        ("docs/fit.md", "https://example.invalid/a.md", "https://example.invalid/a.md"),
    ],
)
def test_links_are_rewritten_outside_code(source, written, on_the_site):
    code = f"`[a]({written})`\n```\n[a]({written})\n```\n"
    rewritten = links.relinked(f"{code}[`a`]({written})", ROOT / source)
    assert rewritten == f"{code}[`a`]({on_the_site})"


def test_links_are_followed_through_pages_outside_docs():
    found = links.linked_from_outside_docs([ROOT / "docs" / "index.md"])
    assert {ROOT / "projects/knn/neighbours.png", ROOT / "CONTRIBUTING.md"} <= set(found)
