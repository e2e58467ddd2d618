"""A model gets the inputs that its weights and its targets call for."""

import pytest
from PIL import Image

from toolkit.checkpoint import migrations
from toolkit.config import load_config
from toolkit.config.resolving import resolve_components
from toolkit.config.section import to_plain
from toolkit.tasks import TASK_REGISTRY, ImageTask
from toolkit.utils import UserError

RESNET, VIT = "torchvision/resnet18", "torchvision/vit_b_16.IMAGENET1K_SWAG_E2E_V1"


@pytest.fixture
def describe(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "1.png")
    (tmp_path / "t.csv").write_text("path,target\n1.png,1\n1.png,2\n")

    def describe(*overrides):
        cfg = load_config("quickstart", ["DATASETS.TRAIN", str(tmp_path / "t.csv"), *overrides])
        kind = TASK_REGISTRY.get(cfg.TASK.NAME)
        return kind.describe(cfg, kind.build_train_dataset(cfg))

    return describe


@pytest.mark.parametrize(
    "arguments",
    [
        f"{{backbone: {RESNET}, weights: torchvision/mine.pth}}",
        f"{{parts: [{{NAME: {RESNET}, ARGS: {{frozen: true}}}}]}}",
    ],
)
def test_a_nested_backbone_keeps_its_size_and_normalisation(describe, arguments):
    info = describe("MODEL", f"{{NAME: probe, ARGS: {arguments}}}")
    assert info["image_size"] == [224, 224] and info["mean"] == [0.485, 0.456, 0.406]


def test_a_task_of_ones_own_gets_them_too():
    cfg = load_config("quickstart", ["MODEL", f"{{NAME: probe, ARGS: {{backbone: {RESNET}}}}}"])
    assert ImageTask.describe(cfg, [(Image.new("L", (8, 8)), 0)])["std"] == [0.229, 0.224, 0.225]


def test_backbones_that_disagree_need_a_setting(describe):
    model = "MODEL", f"{{NAME: pair, ARGS: {{one: {RESNET}, other: {VIT}}}}}"
    with pytest.raises(UserError, match=r"expects \[224, 224\].*expects \[384, 384\].*INPUT.SIZE"):
        describe(*model)
    assert describe(*model, "INPUT.SIZE", "384")["image_size"] == [384, 384]


def test_regression_sees_the_margins_that_a_classifier_crops(describe):
    assert describe("MODEL", RESNET)["crop_fraction"] == 0.875
    assert describe("MODEL", RESNET, "TASK", "regression")["crop_fraction"] == 1


def test_regression_has_only_the_augmentations_that_were_written_for_it(tmp_path):
    def names(cfg):
        return [entry.NAME for entry in cfg.INPUT.AUGMENTATIONS]

    cfg = load_config("cifar10/speedrun", ["TASK", "regression"])
    assert (names(cfg), cfg.TEST.FLIP, cfg.TEST.SHIFT) == ([], False, 0)
    assert "horizontal_flip" in names(load_config("quickstart", ["TASK", "multilabel"]))
    asked = ["input.augmentations", "[horizontal_flip]", "TASK.NAME", "regression"]
    assert names(load_config("quickstart", asked)) == ["horizontal_flip"]
    path = tmp_path / "ages.yaml"
    path.write_text("_BASE_: quickstart\nTASK: regression\n")
    assert names(load_config(path)) == []
    path.write_text(path.read_text() + "INPUT: {AUGMENTATIONS: [horizontal_flip]}\n")
    assert names(load_config(path, ["TASK", "regression"])) == ["horizontal_flip"]


@pytest.mark.parametrize("by_name", [False, True])
def test_regression_that_is_assigned_in_python_drops_the_recipes_augmentations(by_name):
    cfg = load_config("cifar10/speedrun")
    cfg.defrost()
    cfg.TEST.FLIP = True  # as in the recipe, but now asked for
    if by_name:
        cfg.TASK.NAME = "regression"
    else:
        cfg.TASK = "regression"
    used = resolve_components(cfg)
    assert (used.INPUT.AUGMENTATIONS, used.TEST.FLIP, used.TEST.SHIFT) == ((), True, 0)
    cfg.merge_from_list(["TEST.SHIFT", 1])
    used = resolve_components(cfg)
    assert (used.INPUT.AUGMENTATIONS, used.TEST.FLIP, used.TEST.SHIFT) == ((), True, 1)


def test_a_stored_regression_keeps_its_augmentations_and_columns(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "1.png")
    (tmp_path / "t.csv").write_text("path,price,area\n1.png,5,7\n")
    overrides = ["DATASETS.TRAIN", str(tmp_path / "t.csv"), "TASK", "regression"]
    inherited = ["INPUT.AUGMENTATIONS", "[horizontal_flip]", "TEST.FLIP", "true"]
    config = to_plain(load_config("quickstart", overrides + inherited))
    state = {"format_version": 2, "config": config, "info": {"targets": ["price", "area"]}}
    migrations.upgrade(state)
    cfg = migrations.with_replaced_settings(load_config("quickstart", overrides), state["info"])
    assert [entry.NAME for entry in cfg.INPUT.AUGMENTATIONS] == [
        "horizontal_flip"
    ] and cfg.TEST.FLIP
    assert TASK_REGISTRY.get("regression").build_train_dataset(cfg)[0][1].tolist() == [5, 7]
    assert all(to_plain(cfg[name]) == to_plain(config[name]) for name in ("INPUT", "DATASETS"))
