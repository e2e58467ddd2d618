"""The recipes in configs/."""

import json
import math
from pathlib import Path

import pytest
import torch
from PIL import Image

from toolkit.cli import main
from toolkit.config import build_component, load_config
from toolkit.config.resolving import resolve_components
from toolkit.data import TRANSFORM_REGISTRY
from toolkit.modeling import LOSS_REGISTRY, MODEL_REGISTRY, skip_pretrained_weights
from toolkit.solver import OPTIMIZER_REGISTRY

ROOT = Path(__file__).parents[2]
RECIPES = sorted(
    path.relative_to(ROOT / "configs").with_suffix("").as_posix()
    for path in (ROOT / "configs").rglob("*.yaml")
    if not path.name.endswith(".sweep.yaml")
)
FACTS = {"num_classes": 10, "in_channels": 3, "image_size": (32, 32)}

# Each family at its least depth, and each way of training.
SHRUNK = {
    "cifar10/vgg": ["MODEL.ARGS.widths", "[4, 4, 8, 8, 8]"],
    "cifar10/resnet": ["MODEL.ARGS.depth", "8"],
    "cifar10/preact_resnet164": ["MODEL.ARGS.depth", "11"],
    "cifar10/se_resnet": ["MODEL.ARGS.depth", "8"],
    "cifar10/wrn": ["MODEL.ARGS.depth", "10", "MODEL.ARGS.widening", "2"],
    "cifar10/densenet": ["MODEL.ARGS.depth", "10"],
    "cifar10/pyramidnet": ["MODEL.ARGS.depth", "8"],
    "cifar10/resnext": ["MODEL.ARGS.blocks", "[1, 1]"],
    "cifar10/shake_shake": ["MODEL.ARGS.depth", "8"],
    "cifar10/dual_cutout": ["MODEL.ARGS.depth", "8"],
    "cifar10/ricap": ["MODEL.ARGS.depth", "8"],
    "cifar10/lars_4096": ["MODEL.ARGS.depth", "8"],
    "cifar10/speedrun": ["MODEL.ARGS.widths", "[8, 8]"],
    "fashion_mnist/accurate": [],
    "imagenet/resnet50": ["MODEL.ARGS.blocks", "[1, 1]", "MODEL.ARGS.width", "8"],
    "finetune": ["MODEL.NAME", "timm/test_resnet", "MODEL.ARGS.pretrained", "false"],
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("photos"), torch.Generator().manual_seed(0)
    for index in range(4):
        (folder / "ab"[index % 2]).mkdir(exist_ok=True)
        pixels = torch.randint(256, (32, 32, 3), generator=generator, dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(folder / "ab"[index % 2] / f"{index}.png")
    return str(folder)


def take_two_steps(recipe, photos, folder, overrides):
    settings = {
        "OUTPUT_DIR": str(folder),
        "DATASETS.TRAIN": photos,
        "DATASETS.TEST": photos,
        "DATALOADER.NUM_WORKERS": "0",
        "INPUT.SIZE": "32",
        "SOLVER.IMS_PER_BATCH": "4",  # BatchNorm over two values can overflow ResNet-50
        "SOLVER.ACCUMULATION_STEPS": "1",
        "SOLVER.MAX_ITER": "2",
        "TENSORBOARD.ENABLED": "false",
    }
    words = [word for pair in settings.items() for word in pair]
    assert main(["train", "--config-file", recipe, *words, *overrides]) == 0
    last = json.loads((folder / "metrics.json").read_text().splitlines()[-1])
    assert last["iteration"] == 1 and math.isfinite(last["loss"]) and last["grad_norm"] > 0


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_is_valid(recipe, monkeypatch):
    """Its parts are built, and the model has the size that the page of results gives."""
    cfg = resolve_components(load_config(recipe))
    for name in "kaiming_normal_", "kaiming_uniform_":
        monkeypatch.setattr(torch.nn.init, name, lambda tensor, **_: tensor)
    is_large = recipe.startswith("imagenet")
    facts = FACTS | {"num_classes": 1000, "image_size": (224, 224)} if is_large else FACTS
    with skip_pretrained_weights():
        model = build_component(MODEL_REGISTRY, cfg.MODEL, **facts)
    build_component(LOSS_REGISTRY, cfg.LOSS, **FACTS)
    build_component(OPTIMIZER_REGISTRY, cfg.SOLVER.OPTIMIZER, params=model.parameters(), lr=0.1)
    for transform in cfg.INPUT.AUGMENTATIONS:
        build_component(TRANSFORM_REGISTRY, transform, **FACTS)

    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    for row in (line.split(" | ") for line in page.splitlines()):
        if (
            row[0] == f"| `{recipe}`"
            and recipe.startswith(("cifar10", "imagenet"))
            and len(row) == 4
            and "," in row[2]
        ):
            assert row[2] == f"{sum(weight.numel() for weight in model.parameters()):,}"


@pytest.mark.parametrize("recipe", SHRUNK)
def test_each_family_takes_steps(recipe, photos, tmp_path):
    take_two_steps(recipe, photos, tmp_path, SHRUNK[recipe])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted(set(RECIPES) - {"finetune"}))
def test_every_recipe_takes_steps_at_full_size(recipe, photos, tmp_path):
    # Emulated bfloat16 is many times slower on a CPU that lacks it.
    take_two_steps(recipe, photos, tmp_path / "run", ["SOLVER.AMP.ENABLED", "false"])
    for checkpoint in (tmp_path / "run").glob("*.pth"):
        checkpoint.unlink()  # together they would take gigabytes
