"""Every smoke recipe on a device: on the stand-in everywhere, and on a GPU where there is one."""

import math
import os
from pathlib import Path

import pytest
from PIL import Image

from toolkit.checkpoint import read_checkpoint
from toolkit.config import load_config
from toolkit.config.recipes import all_recipes
from toolkit.runs import read_json, read_rows
from toolkit.testing import run_difference

HERE = Path(__file__).parent
RECIPES = ["quickstart", *(name for name in all_recipes() if name.endswith("/smoke"))]
SHORT = ["SEED", 1, "SOLVER.MAX_ITER", 10, "TEST.MAX_BATCHES", 2, "LOG_PERIOD", 5]
COMPILED = ["quickstart", "diffusion/smoke", "knn/smoke", "segmentation/smoke", "hsivi/smoke"]

on_both = pytest.mark.parametrize(
    "target",
    [pytest.param("standin", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)],
)


@pytest.fixture
def plugins(target):
    on_stand_in = target == "standin" or os.environ.get("TEST_ON_STAND_IN")
    return [HERE / "watch.py", *([HERE / "like_mps.py"] if on_stand_in else [])]


@pytest.fixture
def run(job, tmp_path, recipe, plugins):
    if recipe.startswith("detection"):
        pytest.importorskip("pycocotools")

    def start(name, *opts, status=0, **env):
        hooks = [*(dict(hook)["NAME"] for hook in load_config(recipe).HOOKS), "watch"]
        words = [*SHORT, "HOOKS", f"[{', '.join(hooks)}]", *opts]
        words += [word for plugin in plugins for word in ("PLUGINS", plugin)]
        env["TOOLKIT_CACHE"] = str(tmp_path / "cache")
        output = job(name, *words, config=recipe, env=env).wait(status).output
        warnings = [line for line in output.splitlines() if "warning:" in line]
        assert all("no deterministic form" in line for line in warnings), output
        return tmp_path / name

    return start


def first_loss(folder):
    return read_rows(folder)[0]["loss"]


@on_both
@pytest.mark.parametrize("recipe", RECIPES)
def test_it_trains_resumes_and_predicts(run, command, recipe, plugins, tmp_path):
    whole = run("whole")
    run("broken", status=75, WATCH_STOP="6")
    resumed = run("broken")
    # A run is exact unless it says which kernel keeps it from being so.
    if "no deterministic form" not in (whole / "log.txt").read_text():
        assert run_difference(whole, resumed) is None
    checkpoint = whole / "model_final.pth"
    assert "CPU" not in read_checkpoint(checkpoint)["trainer"]["environment"]["device"]

    flags = [word for plugin in plugins for word in ("--plugin", plugin)]
    project = recipe.partition("/")[0]
    if project == "segmentation":
        run("whole", "--eval-only")
        assert read_json(whole / "eval/results.json") == read_json(whole / "results.json")
    elif project == "detection":
        Image.new("L", (28, 28)).save(tmp_path / "blank.png")
        output = command("predict", checkpoint, tmp_path / "blank.png", *flags).wait().output
        assert "object(s)" in output
    elif project == "language":
        assert "42=" in command("sample", checkpoint, "--prompt", "42=", *flags).wait().output
    elif project in ("diffusion", "hsivi", "video"):
        output = tmp_path / ("clip.gif" if project == "video" else "samples")
        command("sample", checkpoint, "--output", output, *flags).wait()
        assert Image.open(output if project == "video" else output / "grid.png").entropy() > 0.01
    else:
        Image.new("L", (28, 28)).save(tmp_path / "blank.png")
        assert "%" in command("predict", checkpoint, tmp_path / "blank.png", *flags).wait().output


@on_both
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_no_step_waits_for_the_device_in_half_precision(run, recipe, dtype):
    opts = ["SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", dtype]
    # torchvision's detectors wait by themselves, since they select the matched anchors by masks.
    waits = "allowed" if recipe == "detection/smoke" else "1"
    assert math.isfinite(first_loss(run("half", *opts, WATCH_WAITS=waits)))


@pytest.mark.gpu
@pytest.mark.skipif(bool(os.environ.get("TEST_ON_STAND_IN")), reason="needs a real GPU")
@pytest.mark.parametrize("target", ["gpu"])
@pytest.mark.parametrize(
    ("recipe", "mode"), [("quickstart", "default"), *((r, "reduce-overhead") for r in COMPILED)]
)
def test_compiled_training_and_evaluation_agree_with_eager(run, recipe, mode):
    """Under CUDA graphs, TEST.FLIP and guidance hold one output while the next is computed."""
    opts = ["CUDA.TF32", False, *(["TEST.FLIP", True] if recipe == "quickstart" else [])]
    opts += ["MODEL.ARGS.dropout", 0] if recipe == "diffusion/smoke" else []
    eager = run("eager", *opts)
    compiled = run("compiled", *opts, "MODEL.COMPILE", True, "MODEL.COMPILE_MODE", mode)
    assert first_loss(compiled) == pytest.approx(first_loss(eager), rel=0.02)
    for name, expected in read_json(eager / "results.json").items():
        found = read_json(compiled / "results.json")[name]
        for metric in (name for name in expected if name.startswith(("loss", "fid", "jensen"))):
            assert found[metric] == pytest.approx(expected[metric], rel=0.05), metric
