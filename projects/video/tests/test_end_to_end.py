"""The shipped recipes, as a user runs them."""

import json
import subprocess
import sys

import pytest
import torch

from toolkit.cli import main
from toolkit.testing import check_config
from toolkit_video import convert

pytestmark = pytest.mark.slow


def test_smoke_passes_the_toolkits_check():
    check_config("video/smoke")


def test_importing_the_plugin_leaves_the_extras_alone():
    code = (
        "import sys, toolkit_video; print({'diffusers', 'transformers', 'av'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_short_demonstration_beats_its_2d_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = ["TEST.MAX_BATCHES=1", "VIDEO.SAMPLE.CLIPS=0"]
    for split in ("TRAIN", "TEST"):
        small += [f"DATASETS.{split}.0.ARGS.canvas=10", f"DATASETS.{split}.0.ARGS.size=7"]
    flat = ["train", "--config-file", "video/garments_2d", "MODEL.ARGS.widths=[16,16]"]
    assert main([*flat, *small, "SOLVER.MAX_ITER=30"]) == 0
    convert.main(["output/garments_2d/model_final.pth", "output/garments_base"])
    clips = ["train", "--config-file", "video/garments", "VIDEO.FRAMES=3", "VIDEO.SAMPLE.STEPS=4"]
    assert main([*clips, *small, "SOLVER.MAX_ITER=90"]) == 0
    scores = json.loads((tmp_path / "output/garments/results.json").read_text())["moving_images"]
    assert scores["loss_unhinted"] < 0.9 * scores["loss_unhinted_2d"]
    assert scores["consistency"] > scores["consistency_2d"]


@pytest.mark.parametrize("only_temporal", [True, False])
def test_sharded_training_matches_one_process(base_folder, cache, tmp_path, only_temporal):
    words = ["train", "--config-file", "video/sd15_full", "MODEL.DEVICE=cpu"]
    words += [f"VIDEO.BASE={base_folder}", f"DATASETS.TRAIN={cache}", f"DATASETS.TEST={cache}"]
    words += [f"VIDEO.ONLY_TEMPORAL={only_temporal}", f"CHECKPOINT.SKIP_FROZEN={only_temporal}"]
    words += ["VIDEO.FRAMES=3", "VIDEO.SAMPLE.STEPS=2", "VIDEO.SAMPLE.CLIPS=1"]
    words += ["SOLVER.IMS_PER_BATCH=3", "SOLVER.AMP.ENABLED=false", "SOLVER.CHECKPOINT_PERIOD=2"]
    words += ["SOLVER.OPTIMIZER.NAME=sgd", "SOLVER.BASE_LR=0.1", "DATALOADER.NUM_WORKERS=0"]
    assert main([*words, f"OUTPUT_DIR={tmp_path / 'one'}", "DISTRIBUTED.FSDP=false"]) == 0
    sharded = [*words, f"OUTPUT_DIR={tmp_path / 'two'}", "--num-procs", "2"]
    subprocess.run([sys.executable, "-m", "toolkit", *sharded], check=True, timeout=600)
    one, two = (torch.load(tmp_path / name / "model_final.pth")["model"] for name in ("one", "two"))
    assert one["unet.conv_out.temporal_conv.bias"].abs().max() > 1e-3
    torch.testing.assert_close(two, one, atol=1e-5, rtol=0)
    assert (tmp_path / "two/samples/0000003.gif").exists()
