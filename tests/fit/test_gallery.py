import copy
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from toolkit.engine import fit, predict
from toolkit.utils import UserError

FILE = Path(__file__).with_name("scripts.py")
gallery = runpy.run_path(str(FILE))


@pytest.mark.parametrize("script", gallery["SCRIPTS"], ids=lambda script: script.__name__)
def test_a_script_equals_its_plain_loop(script, caplog):
    gallery["compare"](script)
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == []


@pytest.mark.slow
def test_all_scripts_equal_their_plain_loops_on_two_processes():
    result = subprocess.run([sys.executable, FILE], capture_output=True, text=True, timeout=900)
    assert result.stderr.count("12 scripts agree") == 2, result.stderr


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_module_ends_with_lightnings_weights_and_metrics():
    from lightning.pytorch import Trainer

    theirs = gallery["lightning_autoencoder"]()
    ours = copy.deepcopy(theirs)
    train = DataLoader(TensorDataset(torch.randn(21, 4) + 2), 8)
    val = DataLoader(TensorDataset(torch.randn(11, 4) - 2), 4)  # so that the last are not the best
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=3, accelerator="cpu", **quiet)
    trainer.fit(theirs, train, val)
    result = fit(ours, train, val=val, epochs=3)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert result["val"]["val_loss"] == pytest.approx(trainer.callback_metrics["val_loss"].item())
    assert result["val"]["val_loss"] > min(result.history["val/val_loss"])
    assert result.history["train_loss"] == pytest.approx(result.history["loss"])
    assert "log" not in vars(ours)


@pytest.mark.parametrize("name", ["on_train_epoch_end", "optimizer_step", "automatic_optimization"])
def test_what_a_lightning_module_needs_and_fit_lacks_is_refused_by_name(name):
    module = gallery["lightning_autoencoder"]()
    if name == "automatic_optimization":
        module.automatic_optimization = False
    else:
        setattr(type(module), name, lambda *arguments: None)
    with pytest.raises(UserError, match=name):
        fit(module, (torch.randn(8, 4),))


def test_a_lightning_module_that_needs_its_logger_is_told_what_to_use():
    class Logging(type(gallery["lightning_autoencoder"]())):
        def validation_step(self, batch):
            assert not self.logger and not self.loggers
            self.logger.experiment.add_histogram("inputs", batch[0])

    data = (torch.randn(8, 4),)
    with pytest.raises(UserError, match=r"validation_step uses self.logger.experiment.*events.log"):
        fit(Logging(), data, val=data)


def test_a_lightning_module_may_use_its_trainer_its_loaders_and_torchmetrics():
    import torchmetrics
    from lightning.pytorch import LightningModule

    inputs, labels = gallery["points"]()
    loader = DataLoader(TensorDataset(inputs, labels), 8)

    class Classifier(LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.accuracy = (
                gallery["mlp"](),
                torchmetrics.Accuracy("multiclass", num_classes=3),
            )

        def forward(self, inputs):
            return self.net(inputs)

        def training_step(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1])

        def test_step(self, batch, batch_idx):
            self.accuracy(self(batch[0]), batch[1])
            self.log("test_acc", self.accuracy)

        def train_dataloader(self):
            return loader

        def configure_optimizers(self):
            optimizer, steps = (
                torch.optim.Adam(self.parameters()),
                self.trainer.estimated_stepping_batches,
            )
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
            return {
                "optimizer": optimizer,
                "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
            }

    module = Classifier()
    result = fit(module, test=loader, epochs=4)
    accuracy = (predict(module, inputs).argmax(1) == labels).float().mean().item()
    assert result["test"]["test_acc"] == pytest.approx(accuracy)
    assert result.history["lr"][-1] == pytest.approx(0.1 / 25 / 1e4)


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_module_may_score_a_whole_validation_at_its_end():
    from lightning.pytorch import Trainer

    class Median(type(gallery["lightning_autoencoder"]())):
        def on_validation_epoch_start(self):
            self.errors = []

        def validation_step(self, batch):
            self.errors.append(F.mse_loss(self.net(batch[0]), batch[0]))

        def on_validation_epoch_end(self):
            self.log("median", torch.stack(self.errors).median())

    module, loader = Median(), DataLoader(TensorDataset(torch.randn(20, 4)), 4)
    found = fit(module, loader, val=loader, epochs=2)["val"]["median"]
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    assert found == pytest.approx(trainer.validate(module, loader, verbose=False)[0]["median"])
