import pytest

from toolkit.config import load_config
from toolkit.engine import DefaultTrainer

QUIET = ["TEST.EVAL_PERIOD", 0, "DEMO.PERIOD", 0, "TENSORBOARD.ENABLED", False]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def configure(tmp_path_factory):
    def configure(*overrides, recipe="hsivi/smoke"):
        folder = str(tmp_path_factory.mktemp("run"))
        return load_config(recipe, [*QUIET, "OUTPUT_DIR", folder, *overrides])

    return configure


@pytest.fixture(scope="session")
def train(configure):
    """Runs a recipe for four steps, unless the overrides say otherwise. Returns the trainer."""

    def train(*overrides, **recipe):
        trainer = DefaultTrainer(configure("SOLVER.MAX_ITER", 4, *overrides, **recipe))
        trainer.results = trainer.train()
        trainer.final = str(trainer.output_dir / "model_final.pth")
        return trainer

    return train
