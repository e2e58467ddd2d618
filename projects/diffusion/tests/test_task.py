"""The diffusion task on the real trainer."""

import copy
import itertools
import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from pytest import approx

from toolkit.config import load_config
from toolkit.data import read_image
from toolkit.engine import DefaultTrainer, load_task
from toolkit.testing import check_config
from toolkit.utils import UserError, seeding
from toolkit_diffusion import Denoiser, DiffusionTask
from toolkit_diffusion.data import CaptionedImages, PairedImages

UNCONDITIONAL = ["DIFFUSION.CLASS_CONDITIONAL", False, "SAMPLING.GUIDANCE", 1]
LEARNS = ["SOLVER.MAX_ITER", 60, "SOLVER.BASE_LR", 0.02, "DIFFUSION.AUGMENT_PROB", 0]
LEARNS += ["DIFFUSION.DENSITY.ARGS.mean", 1.0, "MODEL.ARGS.dropout", 0, "DATASETS.TEST", "[]"]

HOURGLASS = [
    "MODEL",
    "{NAME: hourglass, ARGS: {patch_size: 2, widths: [8, 16], depths: [1, 1], windows: [4, 0], "
    "head_width: 8, mapping_width: 8}}",
]


def brightness(task, conditions):
    drawn = task.draw_samples(range(8), 0, 8, given={k: list(v) for k, v in conditions.items()})
    return drawn.mean(dim=(1, 2, 3))


def test_it_learns_to_draw_the_class_that_is_asked_for(train):
    task = load_task(train(*LEARNS).output_dir / "model_final.pth")
    assert task.shape == (3, 8, 16) and task.info["sigma_data"] == approx(0.848, abs=0.005)
    drawn = brightness(task, {"label": torch.tensor([0] * 4 + [1] * 4)})
    assert drawn[:4].max() < -0.4 and drawn[4:].min() > 0.4


def test_it_learns_to_follow_a_source_image(train, photos, tmp_path):
    for path in photos.glob("*/*.png"):
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        negative = Image.fromarray(255 - np.array(read_image(path)))
        negative.save(tmp_path / path.parent.name / f"{path.stem}.bmp")
    data = f"[{{NAME: paired_images, ARGS: {{root: {photos}, sources: {tmp_path}}}}}]"
    options = ["DATASETS.TRAIN", data, "DIFFUSION.IMAGE_CONDITION", "paired"]
    task = train(*LEARNS, *UNCONDITIONAL, *options).task.eval()
    sources = torch.tensor([0.85] * 4 + [-0.85] * 4).view(8, 1, 1, 1).expand(8, 3, 8, 16)
    drawn = brightness(task, {"source": sources})
    assert drawn[:4].max() < -0.4 and drawn[4:].min() > 0.4


@pytest.mark.parametrize(
    "options",
    [
        ["DIFFUSION.LEARNED_VARIANCE", True, "DIFFUSION.IMAGE_CONDITION", "grayscale"],
        ["DIFFUSION.IMAGE_CONDITION", "low_resolution", "SOLVER.AMP.ENABLED", True],
        ["MODEL", "{NAME: diffusion_transformer, ARGS: {width: 16, depth: 1, mapping_width: 8}}"],
        [*HOURGLASS, "SOLVER.MAX_ITER", 6, "SOLVER.AMP.ENABLED", True],
    ],
)
def test_variants_train_every_parameter(train, options):
    trainer = train(*options, "DEMO.PERIOD", 4)
    assert all(p.grad.abs().sum() > 0 for p in trainer.model.parameters())
    assert math.isfinite(trainer.results["photos"]["fid_pixels4"])


@pytest.mark.parametrize("setting", ["auto", False])
def test_the_first_steps_proof_chooses_the_layout_of_training_and_sampling(train, setting):
    trainer = train("MODEL.CHANNELS_LAST", setting, "DATASETS.TEST", "[]")
    seen = set()
    for task in trainer.task, load_task(trainer.output_dir):
        assert task.channels_last == bool(setting)
        task.model.network.stem.register_forward_hook(lambda _, x, y: seen.add(y.stride(1) == 1))
        brightness(task, {})
    assert seen == {bool(setting)}


def test_a_flat_folder_with_demo_grids(train, photos):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    demo = ["DEMO.PERIOD", 1, "DEMO.START", 3, "DEMO.COUNT", 4, "TENSORBOARD.ENABLED", True]
    folder = train(*UNCONDITIONAL, "DATASETS.TRAIN", str(photos / "dark"), *demo).output_dir
    assert sorted(path.name for path in folder.glob("demo/*")) == ["0000002.png", "0000003.png"]
    assert read_image(folder / "demo/0000003.png").size == (2 * 18 + 2, 2 * 10 + 2)
    events = EventAccumulator(str(folder / "running")).Reload()
    assert [event.step for event in events.Images("demo")] == [2, 3]


def test_a_step_holds_one_noise_level_from_each_stratum(configure):
    trainer, seen = DefaultTrainer(configure("SOLVER.ACCUMULATION_STEPS", 4)), []
    trainer.task.density = lambda u: seen.append(u) or u + 0.1
    trainer.train()
    assert (torch.cat(seen)[-24:] * 6).floor().tolist() == list(range(6)) * 4


def test_weight_decay_spares_vectors_and_the_outer_projections(configure):
    trainer = DefaultTrainer(configure())
    groups = trainer.optimizers["model"].param_groups
    decay = {p: group["weight_decay"] for group in groups for p in group["params"]}
    spared = {name for name, p in trainer.model.network.named_parameters() if not decay[p]}
    assert {name for name in spared if not name.endswith("bias")} == {"stem.weight", "head.weight"}
    assert all(
        name in spared for name, p in trainer.model.network.named_parameters() if p.ndim == 1
    )
    trainer.train()


def test_evaluation_has_its_own_seed_and_batch_size(train, configure):
    trainer = train()
    same_run = ["OUTPUT_DIR", str(trainer.output_dir)]

    def evaluate(*overrides):
        return DefaultTrainer.test(configure(*same_run, *overrides))["photos"]

    results = trainer.results["photos"]
    assert (results["num_samples"], results["num_reference"]) == (6, 12)
    assert evaluate("SEED", 5, "TEST.IMS_PER_BATCH", 4) == approx(results, rel=1e-3)
    assert evaluate("SAMPLING.EVAL_SEED", 1)["fid_pixels4"] != approx(results["fid_pixels4"], 1e-3)


def test_supplied_statistics_equal_the_datasets(train, photos, tmp_path):
    images = np.stack([np.array(read_image(path)) / 255 for path in photos.glob("*/*.png")])
    features = images.reshape(12, 4, 2, 4, 4, 3).mean((2, 4)).transpose(0, 3, 1, 2).reshape(12, -1)
    np.savez(tmp_path / "real.npz", mu=features.mean(0), sigma=np.cov(features.T))
    supplied = ["FID.STATISTICS", str(tmp_path / "real.npz"), "DATASETS.TEST", "[]"]
    expected = train(*UNCONDITIONAL).results["photos"]["fid_pixels4"]
    assert train(*UNCONDITIONAL, *supplied).results == {
        "real": {"fid_pixels4": approx(expected, rel=1e-4), "num_samples": 6}
    }
    with pytest.raises(UserError, match="describes 48 features, but pixels2 gives 12"):
        train(*supplied, "FID.EXTRACTOR.ARGS.size", 2)


def test_our_classifier_as_the_extractor(train, photos, tmp_path):
    settings = ["DATASETS.TRAIN", str(photos), "DATASETS.TEST", "[]", "OUTPUT_DIR", str(tmp_path)]
    settings += ["SOLVER.IMS_PER_BATCH", 6, "SOLVER.MAX_ITER", 30, "TENSORBOARD.ENABLED", False]
    DefaultTrainer(load_config("quickstart", [*settings, "DATALOADER.NUM_WORKERS", 0])).train()
    judge = f"{{NAME: classifier, ARGS: {{checkpoint: {tmp_path / 'model_final.pth'}}}}}"
    results = train(*LEARNS, "DATASETS.TEST", str(photos), "FID.EXTRACTOR", judge).results["photos"]
    assert results["class_accuracy"] == 1 and {"fid_convnet", "kid_convnet"} <= set(results)


def test_gradient_noise_scale_from_uneven_chunks(train, monkeypatch):
    gradients, real_loss = [], DiffusionTask.loss

    def loss_with_a_twin(task, batch):
        twin = copy.deepcopy(task)
        with seeding.isolated_rng():
            parts = torch.autograd.grad(real_loss(twin, batch), list(twin.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
        return real_loss(task, batch)

    monkeypatch.setattr(DiffusionTask, "loss", loss_with_a_twin)
    options = ["SOLVER.MAX_ITER", 1, "SOLVER.IMS_PER_BATCH", 7, "SOLVER.ACCUMULATION_STEPS", 2]
    trainer = train(*options, "HOOKS", "gradient_noise_scale", "DIFFUSION.STRATIFIED", False)
    hook = next(each for each in trainer.hooks if hasattr(each, "averages"))
    first, second = gradients[-2:]  # The trainer's trials come before these.
    small = (first.square().sum() + second.square().sum()).item() / 2
    large, size = ((4 * first + 3 * second) / 7).square().sum().item(), 2 / (1 / 4 + 1 / 3)
    signal, noise = (7 * large - size * small) / (7 - size), (small - large) / (1 / size - 1 / 7)
    assert hook.state_dict() == approx({"signal": 2e-4 * signal, "noise": 2e-4 * noise}, 1e-3)
    row = json.loads((trainer.output_dir / "metrics.json").read_text())
    assert row["gradient_noise_scale"] == approx(max(noise, 5e-5) / max(signal, 5e-5), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["INPUT.SIZE", "[10, 16]"], "10x16 do not fit .* Set INPUT.SIZE"),
        (
            [
                "FID.STATISTICS",
                "a.npz",
                "DATASETS.VAL_FRACTION",
                0.25,
                "TEST.EVALUATORS",
                "regression",
            ],
            "choose the best",
        ),
        (["MODEL", "resnet"], "no diffusion network"),
        (["INPUT.MEAN", 0.3], "Remove INPUT.MEAN"),
        (["DIFFUSION.CONDITION_DROPOUT", 0], "GUIDANCE needs"),
        (["DIFFUSION.SIGMA_MIN", 90], "SIGMA_MIN must be lower"),
        (["DIFFUSION.IMAGE_CONDITION", "paired"], "Use paired_images"),
        (["DIFFUSION.CHANNEL_WEIGHTS", "[1, 2]"], "each of the images' 3 channel"),
        (["SAMPLING.GUIDANCE_INTERVAL", "[5, 0]"], "a lower and a higher noise level"),
        (["DIFFUSION.PAIR_NOISE", True, "SOLVER.ACCUMULATION_STEPS", 2], "must be 1"),
        (["SAMPLING.SAMPLER", "{NAME: lms, ARGS: {order: 0}}"], "order is 0.*at least 1"),
        (["MODEL.ARGS.depths", "[1, 0]"], "at least 1"),
        (["SAMPLING.SAMPLER", "huen"], "Did you mean heun"),
        (["FID.EXTRACTOR", "{NAME: classifier, ARGS: {checkpoint: no.pth}}"], "Train that"),
        (["HOOKS", "gradient_noise_scale"], "ACCUMULATION_STEPS 2"),
        (["HOOKS", "gradient_noise_scale", "SOLVER.ACCUMULATION_STEPS", 2], "STRATIFIED false"),
    ],
)
def test_mistakes_are_refused(train, options, message):
    with pytest.raises(UserError, match=message):
        train(*options)


def test_only_an_evaluation_refuses_likelihoods_without_images(configure):
    cfg = configure("LIKELIHOOD.COUNT", 2, "FID.STATISTICS", "a.npz", "DATASETS.TEST", "[]")
    task = DiffusionTask(cfg, DiffusionTask.describe(cfg, DiffusionTask.build_train_dataset(cfg)))
    with pytest.raises(UserError, match="needs images to score"):
        task.build_eval_datasets("TEST")


def test_classes_need_labels(train, photos):
    with pytest.raises(UserError, match="TRAIN has no classes"):
        train("DATASETS.TRAIN", str(photos / "dark"))


def test_captions_and_sources_are_found_or_named(photos, tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "cat.v2.png")
    with pytest.raises(UserError, match=r"has no caption .*cat\.v2"):
        CaptionedImages(tmp_path)
    (tmp_path / "cat.v2.txt").write_bytes("\ufeffa café\r\ncat\r\n".encode())
    assert CaptionedImages(tmp_path).caption(0) == "a café cat"
    with pytest.raises(UserError, match=r"has no source .*cat\.v2\.\*"):
        PairedImages(tmp_path, photos)


@pytest.mark.parametrize(("name", "channels", "side"), [("mnist", 1, 28), ("cifar10", 3, 32)])
def test_the_full_size_recipes_build(name, channels, side):
    info = {"in_channels": channels, "image_size": [side, side], "sigma_data": 0.5}
    with torch.device("meta"):
        model = DiffusionTask(load_config(f"diffusion/{name}"), info).model
        assert model(torch.zeros(1, channels, side, side), torch.ones(1)).shape[1] == channels
    if name == "mnist":
        assert sum(parameter.numel() for parameter in model.parameters()) == 19_598_849


def test_the_flowers_recipe_has_k_diffusions_parameter_count():
    info = {"in_channels": 3, "image_size": [256, 256], "sigma_data": 0.5}
    with torch.device("meta"):
        task = DiffusionTask(load_config("diffusion/flowers"), info)
    assert sum(parameter.numel() for parameter in task.parameters()) == 22_361_274
    assert task.optimizer_specs()["model"].lr_multipliers == {"network.mapping": 1 / 3}


def test_the_forks_options_reach_the_denoiser(train, monkeypatch):
    batches, real_loss = [], Denoiser.loss

    def spying_loss(denoiser, clean, noise, *rest):
        batches.append(torch.cdist(clean.flatten(1), noise.flatten(1)))
        return real_loss(denoiser, clean, noise, *rest)

    monkeypatch.setattr(Denoiser, "loss", spying_loss)
    options = ["DIFFUSION.PAIR_NOISE", True, "DIFFUSION.CHANNEL_WEIGHTS", "[1, 2, 0]"]
    path = train(*options, "DATASETS.TEST", "[]").output_dir / "model_final.pth"
    orders = torch.tensor(list(itertools.permutations(range(6))))
    assert [costs[range(6), orders].sum(1).argmin().item() for costs in batches[-4:]] == [0] * 4
    # The three noise levels are 80, 3.46 and 0.01.
    drawn = []
    for override in (
        ("GUIDANCE", 1),
        ("GUIDANCE_INTERVAL", "[4, 70]"),
        ("GUIDANCE_INTERVAL", "[0, 5]"),
    ):
        task = load_task(path, overrides=[f"SAMPLING.{override[0]}", override[1]])
        drawn.append(brightness(task, {"label": torch.zeros(8, dtype=torch.long)}))
    assert torch.equal(drawn[0], drawn[1]) and not torch.equal(drawn[0], drawn[2])
    assert task.model.channel_weights.flatten().tolist() == [1, 2, 0]


def test_an_untrained_model_has_a_gaussians_bits_per_dimension(train, photos):
    """A network of zeros makes the exact denoiser of N(0, sigma_data²)."""
    options = ["SOLVER.BASE_LR", 1e-12, "DIFFUSION.SIGMA_DATA", 0.5, "LIKELIHOOD.COUNT", 99]
    results = train(*options, "SOLVER.MAX_ITER", 1).results["photos"]
    values = np.stack([np.array(read_image(path)) for path in photos.glob("*/*.png")]) / 127.5 - 1
    variance = 0.5**2 + 0.01**2
    nats = (np.mean(values**2) / variance + math.log(2 * math.pi * variance)) / 2
    assert results["bpd"] == approx(nats / math.log(2) + math.log2(127.5), abs=3e-3)
    assert results["num_likelihoods"] == 12


@pytest.mark.slow
def test_it_learns_to_follow_captions(train, photos, pretrained):
    data = f"[{{NAME: captioned_images, ARGS: {{root: {photos}}}}}]"
    options = ["DATASETS.TRAIN", data, "DIFFUSION.ENCODER", "text", "SOLVER.MAX_ITER", 150]
    options += ["SOLVER.BASE_LR", 5e-3, "DEMO.PERIOD", "100%"]
    trainer = pretrained(lambda: train(*LEARNS, *UNCONDITIONAL, *options))
    task = load_task(trainer.output_dir / "model_final.pth", overrides=["SAMPLING.GUIDANCE", 1.5])
    drawn = brightness(task, {"text": ["a dark picture"] * 4 + ["a light picture indeed"] * 4})
    assert drawn[:4].max() < -0.3 and drawn[4:].min() > 0.3


@pytest.mark.slow
def test_an_image_encoder_steers_the_samples(train, pretrained):
    trainer = pretrained(lambda: train("DIFFUSION.ENCODER", "{NAME: image, ARGS: {size: 28}}"))
    black, white = ({"source": torch.full((8, 3, 8, 16), value)} for value in (-1.0, 1.0))
    task = trainer.task.eval()
    assert torch.equal(brightness(task, black), brightness(task, black))
    assert not torch.equal(brightness(task, black), brightness(task, white))
    assert (trainer.output_dir / "model_final.pth").stat().st_size < 2**20


@pytest.mark.slow
def test_the_smoke_recipe_passes_toolkit_check():
    check_config("diffusion/smoke")


def test_paired_images_keep_their_depth_and_their_pairs_in_a_split(train, tmp_path):
    for folder, first in ("targets", 1000), ("sources", 1001):
        (tmp_path / folder).mkdir()
        for index in range(8):
            pixels = np.full((8, 8), first + 2 * index, np.uint16)
            Image.fromarray(pixels).save(tmp_path / folder / f"{index}.png")
    folders = {"root": str(tmp_path / "targets"), "sources": str(tmp_path / "sources")}
    data = ["DATASETS.TRAIN", [{"NAME": "paired_images", "ARGS": folders}], "DATASETS.TEST", []]
    options = ["DIFFUSION.IMAGE_CONDITION", "paired", "DATASETS.VAL_FRACTION", 0.25]
    trainer = train(*UNCONDITIONAL, *data, *options, "SOLVER.MAX_ITER", 1)
    batch = trainer.task.examples(range(6), trainer.train_dataset)
    assert len(batch["image"].unique()) == 6
    gaps = batch["source"] - batch["image"]
    assert gaps.min() > 0 and gaps.max() < 1.01 * gaps.min()
    assert trainer.results["held_out"]["num_reference"] == 2
