import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from toolkit.config import load_config
from toolkit.data import BatchPlan
from toolkit.engine import DefaultTrainer, TrainingLoop
from toolkit.modeling import MODEL_REGISTRY
from toolkit.tasks import ClassificationTask
from toolkit.testing import check_config
from toolkit.utils import UserError


@MODEL_REGISTRY.register()
class FlattensWithView(nn.Module):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 2, 7, stride=7), nn.Linear(32, num_classes)

    def forward(self, images):
        return self.head(self.conv(images).view(len(images), -1))


def build(*overrides, model="MODEL.ARGS.widths=[4, 8]"):
    cfg = load_config("quickstart", [model, *overrides])
    dataset = ClassificationTask.build_train_dataset(cfg)
    torch.manual_seed(0)
    return ClassificationTask(cfg, ClassificationTask.describe(cfg, dataset)), dataset


def first_batch(task, dataset):
    return next(task.build_train_loader(dataset, BatchPlan(8)).steps(0))[0].batch


@pytest.fixture
def photos(tmp_path):
    """Three classes to train on, of 6, 3 and 3 photos; the test folder lacks the first."""
    counts = {"train/blue": 6, "train/green": 3, "train/red": 3, "val/green": 1, "val/red": 2}
    for name, count in counts.items():
        (tmp_path / name).mkdir(parents=True)
        for index in range(count):
            image = Image.new("RGB", (90 + 9 * index, 80), name.split("/")[1])
            image.paste("white", (0, 0, 30, 10 + index))
            image.save(tmp_path / name / f"{index}.jpg")
    return f"DATASETS.TRAIN={tmp_path}/train", f"DATASETS.TEST={tmp_path}/val", "INPUT.SIZE=16"


def test_a_task_rebuilt_from_its_info_predicts_what_evaluation_scored(photos, tmp_path):
    task, dataset = build(*photos)
    optimizer = torch.optim.SGD(task.parameters(), lr=0.05)
    steps = task.build_train_loader(dataset, BatchPlan(12)).steps(0)
    for _ in range(40):
        optimizer.zero_grad()
        task.loss(next(steps)[0].batch).backward()
        optimizer.step()
    rebuilt = ClassificationTask(task.cfg, task.info).eval()
    rebuilt.load_state_dict(task.state_dict())
    paths = sorted((tmp_path / "val").rglob("*.jpg"))
    with torch.no_grad():
        datasets = task.eval().build_eval_datasets("TEST")
        results = task.evaluate(datasets, BatchPlan(1), tmp_path / "out")["val"]
        probabilities = rebuilt.predict(torch.stack([rebuilt.preprocess(path) for path in paths]))
    assert task.info["classes"] == ["blue", "green", "red"]
    assert (results["accuracy"], results["num_samples"]) == (1, 3)
    loss = F.nll_loss(probabilities.log(), torch.tensor([1, 2, 2]))
    assert results["loss"] == pytest.approx(float(loss), abs=1e-6)
    assert str(paths[0]) in (tmp_path / "out/val/predictions.csv").read_text()


def test_balanced_class_weights_come_from_the_data_and_count_the_batch(photos):
    task, _ = build(*photos, "LOSS.ARGS.weight=balanced")
    assert task.criterion.count(torch.tensor([0, 0, 1])) == pytest.approx(2 * 4 / 6 + 4 / 3)


def test_the_held_out_share_is_the_validation_set(photos):
    task, _ = build(*photos, "DATASETS.VAL_FRACTION=0.3")
    train, val = task.splits.train, task.splits.held_out
    assert val.labels.tolist() == [0, 0, 1, 2]
    assert len(set(train.paths) | set(val.paths)) == len(train) + len(val) == 12


def test_one_class_is_refused(photos, tmp_path):
    with pytest.raises(UserError, match=r"no classes.*subfolder"):
        build(f"DATASETS.TRAIN={tmp_path}/train/red")


def test_dual_cutout_composes_with_mixing_and_smoothing():
    task, dataset = build("INPUT.AUGMENTATIONS=[{NAME: dual_cutout, ARGS: {alpha: 2}}, mixup]")
    images, targets = first_batch(task, dataset)
    first, second = task.model(images[:, :1]), task.model(images[:, 1:])
    smoothed = 0.9 * targets + 0.01
    expected = -(smoothed * (first.log_softmax(1) + second.log_softmax(1))).sum(1).mean() / 2
    expected += 2 * (first - second).square().mean()
    torch.testing.assert_close(sum(task.loss((images, targets)).values()), expected)


def test_flip_averages_probabilities():
    task, dataset = build("TEST.FLIP=true")
    images, _ = first_batch(task.eval(), dataset)
    expected = (task.model(images).softmax(1) + task.model(images.flip(3)).softmax(1)) / 2
    torch.testing.assert_close(task.predict(images), expected)


@pytest.mark.parametrize(
    ("setting", "is_used"),
    [
        ("SEED=0", True),
        ("MODEL.CHANNELS_LAST=false", False),
        ("MODEL.NAME=FlattensWithView", False),
    ],
)
def test_channels_last_is_used_unless_the_model_cannot_take_it(setting, is_used):
    task, dataset = build("SOLVER.MAX_ITER=1", "SOLVER.WARMUP=0", model=setting)
    strides, layer = [], next(m for m in task.model.modules() if isinstance(m, nn.Conv2d))
    layer.register_forward_hook(lambda _, inputs, output: strides.append(output.stride(1)))
    TrainingLoop(task, task.build_train_loader(dataset, BatchPlan(8))).train()
    assert task.channels_last == (strides[-1] == 1) == is_used
    assert ClassificationTask(task.cfg, task.info).channels_last == is_used
    assert task.predict(task.preprocess(dataset[0][0])[None]).shape == (1, 10)


def test_a_model_with_too_many_outputs_is_refused():
    task, dataset = build("MODEL.ARGS.num_classes=12")
    with pytest.raises(UserError, match=r"\(N, 10\).*\(8, 12\)"):
        task.loss(first_batch(task, dataset))


@pytest.mark.slow
def test_the_quickstart_reaches_88_percent(tmp_path):
    results = DefaultTrainer(load_config("quickstart", ["OUTPUT_DIR", tmp_path])).train()
    assert results["fashion_mnist_sample_test"]["accuracy"] >= 0.88


@pytest.mark.slow
def test_files_with_every_kind_of_augmentation_resume_exactly(photos):
    listed = "[random_resized_crop, RandAugment, random_crop, dual_cutout, cutmix, mixup]"
    overrides = [f"INPUT.AUGMENTATIONS={listed}", "SOLVER.IMS_PER_BATCH=5", *photos]
    check_config("quickstart", [*overrides, "DATALOADER.SAMPLER=class_balanced"])
