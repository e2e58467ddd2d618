import numpy as np
import pytest
import torch
from PIL import Image

from toolkit.cli import preview
from toolkit.utils import UserError


def test_preview_shows_the_augmented_images_in_their_own_colours(tmp_path):
    for name, colour in ("red", (200, 0, 0)), ("blue", (0, 0, 100)):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(tmp_path / "photos" / name / "a.png")
    overrides = [f"DATASETS.TRAIN={tmp_path / 'photos'}", "SOLVER.IMS_PER_BATCH=2"]
    overrides.append("INPUT.AUGMENTATIONS=[{NAME: cutout, ARGS: {size: 4, inside: true}}]")
    preview.main(["--config-file", "quickstart", "-o", str(tmp_path / "p.png"), *overrides])
    pixels = np.array(Image.open(tmp_path / "p.png"))
    red, blue, mean = ((pixels == c).all(2).sum() for c in [(200, 0, 0), (0, 0, 100), (100, 0, 50)])
    assert red == blue > 0
    assert mean == 2 * red / 3  # a quarter of each image


def test_captions_give_the_shares_of_mixed_labels():
    mixed = torch.tensor([[0.25, 0, 0.75], [0, 1, 0]])
    assert preview._captions((None, mixed), "abc", 2) == [["75% c", "25% a"], ["100% b"]]
    assert preview._captions((None, torch.tensor([2, 0])), "abc", 2) == [["c"], ["a"]]


def test_preview_overwrites_only_pictures(tmp_path):
    with pytest.raises(UserError, match=r"must be a \.png"):
        preview.main(["--config-file", "quickstart", "-o", str(tmp_path / "model.pth")])


def test_a_task_may_draw_its_own_targets_on_pictures_of_any_sizes(tmp_path):
    (tmp_path / "drawn.py").write_text(
        """
import torch
from toolkit.tasks import TASK_REGISTRY, Task

@TASK_REGISTRY.register()
class DrawsItself(Task):
    needs_data = False

    def draw_batch(self, size):
        return [torch.full((1, 10 * n, 200), n, dtype=torch.uint8) for n in range(1, size + 1)]
"""
    )
    (tmp_path / "drawn.yaml").write_text("PLUGINS: [drawn.py]\nTASK: DrawsItself\n")
    words = ["-o", str(tmp_path / "p.png"), "--count", "3", "SOLVER.IMS_PER_BATCH=4"]
    preview.main(["--config-file", str(tmp_path / "drawn.yaml"), *words])
    levels = np.array(Image.open(tmp_path / "p.png"))[..., 0]
    assert [(levels == n).sum() for n in (1, 2, 3, 4)] == [2000, 4000, 6000, 0]
