"""The generated reference misses nothing, and links out of docs/ have a place on the site."""

import ast
import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dev.manual import links
from toolkit.cli.main import COMMANDS
from toolkit.config import get_cfg
from toolkit.config.merging import add_plugins
from toolkit.config.section import walk

ROOT = Path(__file__).parents[1]
PROJECTS = sorted(path.parent.name for path in ROOT.glob("projects/*/README.md"))


@pytest.fixture(scope="module")
def generated():
    """The pages come from a new process, because other tests register components in this one."""
    script = "import json; from dev.manual import reference; "
    script += "print(json.dumps(reference.generated_pages()))"
    return json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT))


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
    for module, name in names:
        assert f"\n## `{name}`\n" in generated[f"reference/api/{module}.md"]
        assert f"`{name}`" in generated["reference/api.md"]


def test_an_entry_has_its_signature_its_arguments_and_its_methods(generated):
    page = generated["reference/api/toolkit.engine.md"]
    entry = page.partition("## `build_timeline`")[2].partition("\n## ")[0]
    assert "build_timeline(cfg: CfgNode, loader: TrainLoader) -> Timeline" in entry
    assert "\n- `loader`: " in entry and "\n- `UserError`: " in entry
    assert "\nfit(\n    model" in page and "### `HookBase.after_step`" in page


def test_the_committed_reference_is_current(generated):
    """The layout of `--help` depends on the version of Python, so only its flags are compared."""
    committed = {
        path.relative_to(links.DOCS).as_posix(): path.read_text("utf-8")
        for path in [links.DOCS / "config_reference.md", *links.DOCS.glob("reference/**/*.md")]
    }
    current = dict(generated)
    for pages in committed, current:
        pages["reference/commands.md"] = set(re.findall(r"--\w+", pages["reference/commands.md"]))
    stale = [name for name in committed | current if committed.get(name) != current.get(name)]
    assert not stale, "run `make docs`"


def test_every_page_is_in_the_navigation():
    listed = set(re.findall(r"[\w/.]+\.md", (ROOT / "mkdocs.yml").read_text("utf-8")))
    pages = [*links.DOCS.glob("*.md"), *links.DOCS.glob("reference/*.md")]
    pages += ROOT.glob("projects/*/README.md")
    assert {links.site_uri(page) for page in pages} <= listed


def test_every_listed_component_is_in_the_reference(generated):
    listing = subprocess.check_output([sys.executable, "-m", "toolkit", "list"], text=True)
    sections = re.findall(r"^(\S.*):\n((?:  .*\n)+)", listing, re.MULTILINE)
    listed = [
        (kind.replace(" ", "_"), name)
        for kind, entries in sections
        for name in re.findall(r"^  (\S+?)\(", entries, re.MULTILINE)
    ]
    assert len(listed) > 100
    for kind, name in listed:
        assert f"## `{name}`" in generated[f"reference/components/{kind}.md"]
        assert f"`{name}`" in generated["reference/components.md"]


@pytest.mark.parametrize("project", PROJECTS)
def test_every_key_of_a_project_is_in_the_reference(project, generated):
    core, cfg = {path for path, *_ in walk(get_cfg())}, get_cfg()
    add_plugins(cfg, [project])
    tables = generated["reference/project_keys.md"]
    assert [
        path for path, *_ in walk(cfg) if path not in core and f"| `{path}`" not in tables
    ] == []


def test_every_command_is_in_the_reference(generated):
    points = importlib.metadata.distribution("train-toolkit").entry_points
    text = generated["reference/commands.md"]
    for name in [*COMMANDS, *points.select(group="toolkit.commands").names]:
        assert f"## `toolkit {name}`\n\n```text\nusage: toolkit {name} " in text


@pytest.mark.parametrize(
    ("source", "written", "on_the_site"),
    [
        ("docs/fit.md", "configs.md#values", "configs.md#values"),
        ("docs/fit.md", "../projects/knn", "projects/knn/README.md"),
        ("docs/reference/api.md", "../../setup.py", "../source/setup.py.md"),
        ("projects/knn/README.md", "../../docs/data.md#folders", "../../data.md#folders"),
        ("projects/knn/README.md", "neighbours.png", "neighbours.png"),
        ("README.md", "docs/fit.md", "fit.md"),
        ("docs/fit.md", "../README.md", "index.md"),
        ("docs/fit.md", "../missing.py", "../missing.py"),
        ("docs/fit.md", "https://example.invalid/a.md", "https://example.invalid/a.md"),
    ],
)
def test_links_are_rewritten_outside_code(source, written, on_the_site):
    code = f"`[a]({written})`\n```\n[a]({written})\n```\n"
    rewritten = links.relinked(f"{code}[`a`]({written})", ROOT / source)
    assert rewritten == f"{code}[`a`]({on_the_site})"


def test_links_are_followed_through_pages_outside_docs():
    found = links.linked_from_outside_docs([ROOT / "README.md"])
    assert {ROOT / "projects/knn/neighbours.png", ROOT / "CONTRIBUTING.md"} <= set(found)
