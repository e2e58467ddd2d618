"""Real installs outside the checkout: the wheel, a git URL, and a generated project."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SHORT = ["SOLVER.MAX_ITER", "20"]
PIP = ["python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed"]


@pytest.fixture
def source(tmp_path):
    """A repository of the files that git would commit, so that nothing ignored can help."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs git and a clone")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    folder = tmp_path / "source"
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run(git + command, cwd=folder, check=True)
    return folder


@pytest.fixture
def run(tmp_path):
    """Runs a command in an empty folder, in a new environment that borrows only dependencies."""
    environment, work = tmp_path / "environment", tmp_path / "work"
    venv.create(environment)
    work.mkdir()
    # A folder named in a .pth file is searched, but not its own .pth files, nor so the checkout.
    (site,) = environment.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def command(program, *arguments, cwd=work):
        words = [environment / "bin" / program, *arguments]
        result = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    command.work, command.site = work, site
    return command


def test_the_wheel_and_a_project_generated_from_it(source, run):
    build = [sys.executable, "-m", "build", "--no-isolation", source]  # through the sdist
    subprocess.run(build, check=True, capture_output=True)
    run(*PIP, *source.glob("dist/*.whl"))
    shutil.rmtree(source)
    assert str(run.site) in run("python", "-c", "import toolkit; print(toolkit.__file__)")
    run("toolkit", "train", "--config-file", "quickstart", *SHORT)
    results = json.loads((run.work / "output" / "quickstart" / "results.json").read_text())
    assert results["fashion_mnist_sample_test"]["num_samples"] == 2000
    for project in sorted(path.name for path in (ROOT / "projects").iterdir() if path.is_dir()):
        run("toolkit", "train", "--config-file", f"{project}/smoke")
        assert (run.work / "output" / project / "smoke" / "model_final.pth").exists()

    run("toolkit", "new", "my-idea")
    run(*PIP, run.work / "my-idea")
    assert "2 passed" in run("python", "-m", "pytest", cwd=run.work / "my-idea")
    shutil.rmtree(run.work / "my-idea")
    assert "my_idea_mlp" in run(
        "toolkit", "train", "--config-file", "my_idea/smoke", "--num-procs", "2"
    )


def test_a_git_url(source, run):
    run(*PIP, f"git+{source.as_uri()}")
    shutil.rmtree(source)
    assert "accuracy" in run(
        "python", "-m", "toolkit", "train", "--config-file", "quickstart", *SHORT
    )
