"""The docs' examples run, and their links and keys exist."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from toolkit.config import get_cfg
from toolkit.config.section import walk

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("projects/*/README.md")])


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def follow(page, folder):
    """Write each block that starts with a file's name, and run each command."""
    for language, text in blocks(page):
        if language != "bash":
            (folder / text.splitlines()[0].removeprefix("# ")).write_text(text)
            continue
        for line in text.splitlines():
            program, *arguments = shlex.split(line)
            start = [sys.executable, *{"toolkit": ["-m", "toolkit"], "python": []}[program]]
            result = subprocess.run(start + arguments, cwd=folder, capture_output=True, text=True)
            assert result.returncode == 0, line + result.stdout + result.stderr


def results(folder, name):
    return json.loads((folder / "output" / name / "results.json").read_text())


@pytest.mark.slow
def test_the_extension_guide(tmp_path):
    follow("docs/extending.md", tmp_path)
    assert results(tmp_path, "waves")["waves"]["mse"] < 0.01
    assert results(tmp_path, "duel")["samples"]["loss"] < 0.3
    assert "loss/mirror" in (tmp_path / "output/mirror/metrics.json").read_text()
    assert results(tmp_path, "own")["waves"]["num_samples"] == 101
    assert results(tmp_path, "0.03") == results(tmp_path, "waves")


@pytest.mark.slow
def test_the_guide_to_fit(tmp_path):
    follow("docs/fit.md", tmp_path)
    assert results(tmp_path, "mine")["test"]["accuracy"] > 0.9


@pytest.mark.slow
def test_the_page_on_runs(tmp_path):
    follow("docs/runs.md", tmp_path)
    assert results(tmp_path, "adam")["fashion_mnist_sample_test"]["accuracy"] > 0.85


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch, command):
    """A tiny model stands in for the pretrained one, which is slow and has to be downloaded."""
    monkeypatch.chdir(tmp_path)
    tiny = "MODEL: {NAME: convnet, ARGS: {widths: [8, 16]}}\nINPUT:\n  CHANNELS: 3\n  SIZE: 16"
    for language, text in blocks("docs/tutorial.md"):
        if language in ("python", "yaml"):
            name = text.splitlines()[0].removeprefix("# ")
            Path(name).write_text(text.replace("INPUT:\n  SIZE: 64", tiny))
        elif language == "bash":
            for program, *arguments in map(shlex.split, text.splitlines()):
                if program == "toolkit":
                    command(*arguments).wait()
                else:
                    printed = subprocess.check_output([sys.executable, *arguments], text=True)
    assert re.fullmatch(r"(boot|sandal|sneaker) [\d.]+%\n", printed)  # from the ONNX model
    assert "convnet" in Path("output/shoes/config.yaml").read_text()
    for run in ("shoes", "shoes/eval", "penalty"):
        assert results(tmp_path, run)["test"]["num_samples"] == 150
    assert "loss/penalty" in Path("output/penalty/metrics.json").read_text()
    assert len(Path("predictions.csv").read_text().splitlines()) == 1 + 150
    for picture in ("preview", "curves", "output/shoes/test/mistakes"):
        assert Path(f"{picture}.png").exists()


def test_the_example_in_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = [text for language, text in blocks("README.md") if language == "python"]
    names = {}
    exec(example, names)
    assert names["results"]["test"]["accuracy"] > 0.8


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    text = re.sub(r"(?s)```.*?```", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_keys_that_the_docs_name_exist():
    cfg = get_cfg()
    known = {path for path, *_ in walk(cfg)} | {"MODEL.NAME", "MODEL.ARGS", "SOLVER.AMP"}
    sections = "|".join(name for name in cfg if any(key.startswith(f"{name}.") for key in known))
    wrong = [
        f"{page.name}: {key}"
        for page in PAGES
        if page.parent.parent.name != "projects"
        for key in re.findall(rf"(?<![\w.])(?:{sections})\.[A-Z_0-9]+\b", page.read_text())
        if key not in known
    ]
    assert not wrong
