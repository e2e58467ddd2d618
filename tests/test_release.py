"""What was written against the release, or stored by it, still works."""

import importlib
import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from toolkit.checkpoint import read_checkpoint
from toolkit.testing import run_difference

RELEASE = "5d08aa3"
ROOT = Path(__file__).parents[1]
PROJECTS = ["template", "segmentation", "knn", "diffusion", "hsivi", "video"]


def test_released_names_import_from_where_they_did():
    """Each line has a module, a name and, for a class, its methods."""
    for line in (ROOT / "tests/fixtures/released_names.txt").read_text().splitlines():
        module, name, *members = line.split()
        imported = importlib.import_module(module)
        assert name in imported.__all__, line
        assert [each for each in members if not hasattr(getattr(imported, name), each)] == []


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone with the release in its history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture
def train_with(release, tmp_path):
    """Trains with the core in a folder. The projects are always the release's."""

    def train(core, config, name, *words, status=0, **env):
        env["PYTHONPATH"] = os.pathsep.join(map(str, [core, *release.glob("projects/*")]))
        env["TOOLKIT_CACHE"] = tmp_path / "cache"
        words = ["--config-file", release / config, "--resume", "SEED", "1", *words]
        command = [sys.executable, core / "tools/train_net.py", *words, "MODEL.DEVICE", "cpu"]
        result = subprocess.run(
            [*command, "OUTPUT_DIR", tmp_path / name], env=os.environ | env, capture_output=True
        )
        assert result.returncode == status, result.stderr.decode()
        assert b"bit for bit" not in result.stdout
        return tmp_path / name

    return train


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "fault"), [("1", "SIGTERM@eval"), ("3", "SIGTERM@5")])
def test_a_run_that_the_release_stopped_ends_with_its_bits(release, train_with, processes, fault):
    """With two parameter groups on three ranks, the order of DDP's sums shows in the bits."""
    toy, words = "tests/toy/toy.yaml", ["--num-procs", processes, "DATASETS.VAL", "toy_points_test"]
    words += ["SOLVER.DECAY_NORMS_AND_BIASES", "false", "SOLVER.SCHEDULER", "plateau"]
    whole = train_with(release, toy, "whole", *words)
    train_with(release, toy, "broken", *words, status=75, TOY_FAULT=fault)
    resumed = train_with(ROOT, toy, "broken", *words)
    assert run_difference(whole, resumed) is None
    hooks = read_checkpoint(resumed / "model_final.pth")["trainer"]["ranks"][0]["hooks"]
    assert hooks.keys() == {"Memory", "toolkit.Ema", "toolkit.Validation"}


@pytest.mark.slow
@pytest.mark.parametrize("project", PROJECTS)
def test_released_projects_train_alike_as_outside_plugins(release, train_with, project):
    config = f"projects/{project}/configs/smoke.yaml"
    runs = train_with(release, config, "then"), train_with(ROOT, config, "now")
    assert run_difference(*runs) is None
