import numpy as np
import pytest
from PIL import Image

from toolkit.config import load_config
from toolkit.engine import DefaultTrainer
from toolkit.utils import UserError

BRIEF = [
    *("SOLVER.MAX_ITER", 4, "SOLVER.IMS_PER_BATCH", 6, "TEST.EVAL_PERIOD", 0, "DEMO.PERIOD", 0),
    *("SAMPLING.EVAL_COUNT", 6, "TENSORBOARD.ENABLED", False, "DATALOADER.NUM_WORKERS", 0),
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """12 RGB images of 8×16 pixels, in the class folders `dark` and `light`, with captions."""
    root, rng = tmp_path_factory.mktemp("data") / "photos", np.random.default_rng(0)
    for name, lowest in ("dark", 0), ("light", 215):
        (root / name).mkdir(parents=True)
        for index in range(6):
            pixels = rng.integers(lowest, lowest + 40, (8, 16, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
            (root / name / f"{index}.txt").write_text(f"a {name} picture" + " indeed" * index)
    return root


@pytest.fixture(scope="session")
def configure(photos, tmp_path_factory):
    """The smoke recipe on `photos`, cut to four steps, with more overrides and a new folder."""

    def configure(*overrides):
        data = ["DATASETS.TRAIN", str(photos), "DATASETS.TEST", str(photos)]
        folder = ["OUTPUT_DIR", str(tmp_path_factory.mktemp("run"))]
        return load_config("diffusion/smoke", [*BRIEF, *data, *folder, *overrides])

    return configure


@pytest.fixture(scope="session")
def train(configure):
    def train(*overrides):
        trainer = DefaultTrainer(configure(*overrides))
        trainer.results = trainer.train()
        return trainer

    return train


@pytest.fixture
def pretrained():
    """Calls a function that downloads a model, or skips the test if that fails."""

    def build(function):
        try:
            return function()
        except UserError as error:
            if "cannot load" not in str(error) and "extra" not in str(error):
                raise
            pytest.skip(str(error))

    return build
