"""The examples on data, clusters and other tools run, and troubleshooting.md quotes real messages.

On those pages, a `bash` block is run here. An `sh` block is not, because it needs a cluster, a
download or much time. A block of code whose first line names a file is written to that file.
"""

import ast
import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from PIL import Image

from toolkit.config import load_config
from toolkit.config.resolving import resolve_components

ROOT = Path(__file__).parents[1]
SHORT = ["SOLVER.MAX_ITER", 2, "TEST.MAX_BATCHES", 1, "DATALOADER.NUM_WORKERS", 0]


@pytest.fixture
def follow(tmp_path, monkeypatch, command):
    """Follow a page in a temporary folder, with each `toolkit train` cut to two steps."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        program, *words = shlex.split(line)
        if program == "python":
            with torch.random.fork_rng(devices=[]):
                runpy.run_path(*words, run_name="__main__")
        else:  # in a forked process, so that the page's plugins stay out of our registries
            assert program == "toolkit"
            command(*words, *(SHORT if words[0] == "train" else [])).wait()

    def follow_page(page):
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            if name := re.match(r"# (\w+\.(?:py|yaml))\n", block):
                Path(name[1]).write_text(block, encoding="utf-8")
            elif language == "bash":
                for line in block.splitlines():
                    run(line)

    return follow_page


def results(name):
    return json.loads(Path("output", name, "results.json").read_text())


def logged(name):
    rows = Path("output", name, "metrics.json").read_text().splitlines()
    return {key for row in rows for key in json.loads(row)}


def test_own_data(follow):
    for name, colour in ("cat", "red"), ("dog", "blue"):
        Path("photos", name).mkdir(parents=True)
        for number in range(15):
            Image.new("RGB", (20 + number, 24), colour).save(f"photos/{name}/{number}.png")
    follow("data.md")
    assert results("photos")["held_out"]["num_samples"] == 6
    assert Path("preview.png").is_file()
    assert results("signals")["held_out"]["accuracy"] > 0.9


def test_cluster(follow):
    follow("clusters.md")
    assert results("two")


def test_coming_from_other_tools(follow):
    for package in "lightning", "transformers", "pycocotools":
        pytest.importorskip(package)
    follow("coming_from.md")
    assert results("noisy")["val"]["accuracy"] > 0.85
    assert "logit_size" in logged("noisy")
    assert results("bert")["val"]["accuracy"] > 0.9
    assert Path("my-bert", "config.json").is_file()
    assert resolve_components(load_config("birds.yaml")).SOLVER.MAX_ITER == 9000


def texts_in(node):
    """The strings under `node` but for docstrings, with `…` for an f-string's or a log's fields."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield re.sub(r"%[sdr]", "…", node.value)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


def test_troubleshooting_quotes_messages_that_the_toolkit_has():
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| (`.*?`) \|", page, re.MULTILINE)
    quoted = [message for cell in cells for message in re.findall(r"`(.*?)`", cell)]
    trees = (ast.parse(path.read_bytes()) for path in ROOT.glob("toolkit/**/*.py"))
    source = "\n".join(text for tree in trees for text in texts_in(tree))
    assert len(quoted) > 5
    assert [message for message in quoted if message not in source] == []
