"""The task and the commands, through the real trainer."""

import json
import runpy
import shutil
import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import default_collate

from toolkit import cli
from toolkit.config import load_config
from toolkit.data import BatchPlan
from toolkit.engine import DefaultTrainer, load_task
from toolkit.utils import UserError, exit_status
from toolkit_video import convert, encode, load_unet
from toolkit_video.cache import EncodedClips

WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


def is_temporal(name):
    return "temporal" in name


@pytest.fixture(scope="module")
def configure(base_folder, cache):
    """The Stable Diffusion recipe, shrunk to the tiny base."""

    def configure(folder, *overrides):
        shrunk = {
            "OUTPUT_DIR": folder,
            "MODEL.DEVICE": "cpu",
            "VIDEO.BASE": base_folder,
            "VIDEO.FRAMES": 3,
            "VIDEO.SAMPLE.STEPS": 2,
            "VIDEO.SAMPLE.CLIPS": 0,
            "DATASETS.TRAIN": cache,
            "DATALOADER.NUM_WORKERS": 0,
            "SOLVER.IMS_PER_BATCH": 3,
            "SOLVER.BASE_LR": 0.01,
            "SOLVER.CHECKPOINT_PERIOD": "1ep",
            "SOLVER.AMP.ENABLED": False,
            "TENSORBOARD.ENABLED": False,
        }
        words = [word for pair in shrunk.items() for word in pair]
        return load_config("video/sd15", [str(word) for word in (*words, *overrides)])

    return configure


@pytest.fixture(scope="module")
def run(configure, cache, tmp_path_factory):
    """Four steps, with samples and validation after every second."""
    folder = tmp_path_factory.mktemp("run")
    extras = ["DATASETS.TEST", cache, "VIDEO.COMPARE_2D", True, "TEST.EVAL_FIRST", True]
    extras += ["VIDEO.SAMPLE.CLIPS", 2, "TENSORBOARD.ENABLED", True]
    DefaultTrainer(configure(folder, *extras)).train()
    return folder


def weights(path):
    return torch.load(path)["model"]


def rewind(run, folder):
    """A copy of the run as it was after its first checkpoint."""
    folder.mkdir()
    for name in ("model_0000001.pth", "config.yaml", "metrics.json"):
        shutil.copy(run / name, folder)
    (folder / "last_checkpoint").write_text("model_0000001.pth")
    return folder


def test_only_temporal_weights_move_and_only_they_are_saved_periodically(run, base_folder):
    final, base = weights(run / "model_final.pth"), load_file(base_folder / WEIGHTS)
    torch.testing.assert_close({key: final[f"unet.{key}"] for key in base}, base, atol=0, rtol=0)
    periodic = weights(run / "model_0000001.pth")
    assert set(periodic) == set(filter(is_temporal, final))
    assert not any(torch.equal(periodic[name], final[name]) for name in periodic)


def test_the_held_out_loss_starts_at_the_2d_models_which_never_changes(run):
    rows = [json.loads(line) for line in (run / "metrics.json").read_text().splitlines()]
    own, flat = ([r[key] for r in rows if key in r] for key in ("cache/loss", "cache/loss_2d"))
    # The first evaluation precedes the first step, which chooses the memory layout.
    assert flat == [pytest.approx(flat[1], abs=1e-7), flat[1], flat[1]]
    assert own[0] == pytest.approx(flat[0], abs=1e-5)
    assert own[-1] < flat[0] - 0.01


def test_samples_are_written_each_period(run):
    assert sorted(path.name for path in (run / "samples").iterdir()) == [
        "0000001.gif",
        "0000003.gif",
    ]
    with Image.open(run / "samples/0000003.gif") as gif:
        assert (gif.n_frames, gif.size) == (3, (2 * 66 + 2, 3 * 66 + 2))
    boards = [EventAccumulator(str(folder)).Reload() for folder in (run, run / "running")]
    (board,) = [board for board in boards if "samples" in board.Tags()["images"]]
    assert [event.encoded_image_string[:3] for event in board.Images("samples")] == [b"GIF"] * 2


def test_resume_is_exact_and_refuses_another_base(run, base_folder, tmp_path):
    folder, base = rewind(run, tmp_path / "run"), shutil.copytree(base_folder, tmp_path / "base")
    overrides = ["OUTPUT_DIR", str(folder), "VIDEO.BASE", str(base), "TENSORBOARD.ENABLED", "no"]
    cfg = load_config(str(run / "config.yaml"), overrides)
    state = load_file(base_folder / WEIGHTS)
    save_file(state | {"conv_out.bias": state["conv_out.bias"] + 1e-3}, base / WEIGHTS)
    with pytest.raises(UserError, match=r"conv_out\.bias"):
        DefaultTrainer(cfg, resume=True)

    shutil.copy(base_folder / WEIGHTS, base / WEIGHTS)
    DefaultTrainer(cfg, resume=True).train()
    resumed, unbroken = (weights(place / "model_final.pth") for place in (folder, run))
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
    assert [path.name for path in (folder / "samples").iterdir()] == ["0000003.gif"]
    assert (folder / "samples/0000003.gif").read_bytes() == (
        run / "samples/0000003.gif"
    ).read_bytes()


def test_chunks_and_stored_activations_train_alike(run, configure, tmp_path):
    changes = ["SOLVER.ACCUMULATION_STEPS", 2, "MODEL.CHECKPOINT_ACTIVATIONS", "[]"]
    DefaultTrainer(configure(tmp_path, *changes)).train()
    ours, theirs = (load_task(folder / "model_final.pth").model for folder in (tmp_path, run))
    inputs = torch.randn(1, 9, 3, 8, 8), torch.tensor([500]), torch.randn(1, 12, 16)
    torch.testing.assert_close(ours(*inputs), theirs(*inputs), atol=1e-2, rtol=0)


def model_inputs(run, *overrides, clips=1):
    """A batch, and what the loss gives the model for it."""
    task = load_task(run / "model_final.pth", overrides=[str(word) for word in overrides])
    dataset = task.build_train_dataset(task.cfg)
    batch, seen = default_collate([dataset[index % 6] for index in range(clips)]), []
    task.model.forward = lambda *inputs: seen.extend(inputs) or inputs[0][:, :4]
    task.build_train_loader(dataset, BatchPlan(1))
    task.loss(batch)
    assert not {"_vae", "_text_parts"} & set(vars(task.codec))
    return batch, *seen


@pytest.mark.parametrize(("spacing", "sources"), [(0, [0, 0, 0]), (2, [0, 0, 2])])
def test_the_hint_is_a_clean_frame_and_the_mask_is_zero(run, spacing, sources):
    batch, x, _, _ = model_inputs(run, "VIDEO.MASK_PROB", 0, "VIDEO.HINT_SPACING", spacing)
    assert not x[:, 4].any()
    assert torch.equal(x[:, 5:], batch["latents"][:, sources].transpose(1, 2))


def test_masks_and_captions_are_dropped_at_their_rates(run, cache):
    rates = ["VIDEO.MASK_PROB", 0.6, "VIDEO.CAPTION_DROPOUT", 0.25]
    batch, x, levels, text = model_inputs(run, *rates, clips=400)
    stored = load_file(cache / "blank.safetensors")
    empty, kept = ((text == each).all((1, 2)) for each in (stored["text"], batch["text"]))
    assert torch.equal(empty, ~kept)
    assert empty.float().mean() == pytest.approx(0.25, abs=0.07)
    mask = x[:, 4:5, 2].bool()
    assert mask.any((1, 2, 3)).float().mean() == pytest.approx(0.6, abs=0.07)
    assert torch.equal(x[:, 5:, 2], torch.where(mask, stored["latents"], batch["latents"][:, 0]))
    assert levels.min() < 20 and 980 < levels.max() < 1000


def test_weight_decay_spares_the_identity_kernels(configure, tmp_path):
    trainer = DefaultTrainer(configure(tmp_path))
    (optimizer,) = trainer.optimizers.values()
    decay = {p: group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    for name, parameter in trainer.model.named_parameters():
        expected = 0.01 if "attn_temporal" in name else 0 if is_temporal(name) else None
        assert decay.get(parameter) == expected, name


def test_the_first_steps_proof_chooses_the_layout(run):
    seen = []
    for overrides in [], ["MODEL.CHANNELS_LAST", "false"]:
        model = load_task(run / "model_final.pth", overrides=overrides).model
        model.unet.conv_in.register_forward_hook(lambda _, x, y: seen.append(y.stride(1) == 1))
        model(torch.randn(1, 9, 3, 8, 8), torch.tensor([500]), torch.randn(1, 12, 16))
    assert seen == [True, False]


def test_frozen_weights_in_bfloat16(configure, tmp_path):
    half = ["SOLVER.AMP.ENABLED", True, "VIDEO.FROZEN_DTYPE", "bfloat16", "SOLVER.MAX_ITER", 2]
    DefaultTrainer(configure(tmp_path, *half, "VIDEO.SAMPLE.CLIPS", 1)).train()
    for name, tensor in weights(tmp_path / "model_final.pth").items():
        exact = is_temporal(name) or "norm" in name
        assert tensor.dtype == (torch.float32 if exact else torch.bfloat16), name
        assert tensor.isfinite().all()
    cli.run(["sample", str(tmp_path / "model_final.pth"), "--output", str(tmp_path / "a.gif")])


def test_the_2d_model_is_shown_beside_prompts_without_hints(configure, tmp_path):
    changes = ["VIDEO.SAMPLE.PROMPTS", "cat", "VIDEO.COMPARE_2D", True, "SOLVER.MAX_ITER", 1]
    DefaultTrainer(configure(tmp_path, *changes)).train()
    with Image.open(tmp_path / "samples/0000000.gif") as gif:
        assert (gif.n_frames, gif.size) == (3, (66 + 2, 2 * 66 + 2))


def test_everything_trains_on_pixels_encoded_as_it_goes(configure, base_folder, tmp_path):
    from toolkit.data import DATASET_REGISTRY

    @DATASET_REGISTRY.register(name="test_noise_clips")
    def noise_clips(frames: int):
        return [(torch.randint(256, (frames, 3, 8, 8), dtype=torch.uint8), "noise")] * 6

    Image.new("RGB", (9, 9), "red").save(tmp_path / "hint.png")
    changes = ["DATASETS.TRAIN", "test_noise_clips", "VIDEO.ONLY_TEMPORAL", False]
    changes += ["VIDEO.SAMPLE.PROMPTS", "[cat, dog]", "VIDEO.SAMPLE.HINTS", tmp_path / "hint.png"]
    changes += ["VIDEO.SAMPLE.FORMAT", "mp4", "SOLVER.MAX_ITER", 2]
    DefaultTrainer(configure(tmp_path / "run", *changes)).train()
    final, base = weights(tmp_path / "run/model_final.pth"), load_file(base_folder / WEIGHTS)
    assert not any(torch.equal(final[f"unet.{key}"], base[key]) for key in base)
    assert (tmp_path / "run/samples/0000001.mp4").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["VIDEO.BASE", "nowhere"], "nowhere is not a folder"),
        (["VIDEO.BASE", ""], "VIDEO.BASE is empty"),
        (["MODEL.NAME", "small_unet"], "would ignore VIDEO.BASE"),
        (["MODEL.NAME", "small_unet", "VIDEO.BASE", ""], "encoded for another VAE"),
        (["MODEL.ARGS.temporal", False], "no temporal layers"),
        (["VIDEO.FROZEN_DTYPE", "float16"], "needs VIDEO.ONLY_TEMPORAL and SOLVER.AMP"),
        (["VIDEO.SAMPLE.STEPS", 1000], "Give 1 to 999"),
        (["VIDEO.SAMPLE.PROMPTS", "cat", "VIDEO.SAMPLE.HINTS", "no.png"], r"no\.png"),
        (["VIDEO.SAMPLE.NEGATIVE_PROMPT", "dog", "VIDEO.SAMPLE.GUIDANCE", 1], "no effect"),
        (["VIDEO.SAMPLE.SCHEDULER", "{NAME: ddim, ARGS: {etta: 1}}"], "no argument 'etta'"),
        (["DATASETS.TRAIN", "."], "not an encoded cache"),
        (["DATASETS.TRAIN", "fashion_mnist_sample_test"], "does not hold clips"),
    ],
)
def test_mistakes_are_named_before_the_first_step(configure, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        DefaultTrainer(configure(tmp_path, *overrides)).train()
    assert not list(tmp_path.glob("*.pth"))


def test_the_encode_command_reports_each_clip(base_folder, write_video, tmp_path, capsys):
    write_video(tmp_path / "in/long.mp4", frames=20)
    write_video(tmp_path / "in/brief.mp4", frames=2)
    (tmp_path / "in/bad.mp4").write_text("no video")
    words = [str(tmp_path / "in"), str(tmp_path / "out"), "--base", str(base_folder), "--size"]
    assert exit_status(encode.main, [*words, "9"]) == 2
    encode.main([*words, "8x12", "--min-frames", "3", "--max-frames", "18"])
    broken, short, total = capsys.readouterr().out.splitlines()
    assert short == "short: 'brief.mp4': 2 of 3 frames"
    assert broken.startswith("broken: 'bad.mp4': 'cannot decode it")
    assert total == "1 clips ready (0 from before, 0 captioned), 1 too short, 1 broken."
    (entry,) = json.loads((tmp_path / "out/index.json").read_text())["clips"]
    latents = load_file(tmp_path / f"out/clips/{entry['key']}.safetensors")["latents"]
    assert latents.shape == (18, 4, 4, 6)


def test_the_sample_command_follows_its_seed_prompt_and_length(run, tmp_path):
    def make(name, *flags):
        cli.run(["sample", str(run / "model_final.pth"), "--output", str(tmp_path / name), *flags])
        return (tmp_path / name).read_bytes()

    first = make("a.gif", "--prompt", "cat")
    assert make("a.gif", "--prompt", "cat") == first
    assert make("a.gif", "--prompt", "cat", "--seed", "1") != first
    assert make("a.gif", "--prompt", "dog") != first
    make("b.mp4", "--frames", "5", "--size", "8x12", "--hint", str(tmp_path / "a.gif"))
    with av.open(str(tmp_path / "b.mp4")) as video:
        assert [(f.height, f.width) for f in video.decode(video=0)] == [(64, 96)] * 5
    with pytest.raises(UserError, match=r"\.gif or \.mp4"):
        make("c.png")
    with pytest.raises(UserError, match="base has moved"):
        make("c.gif", "VIDEO.BASE", str(tmp_path / "gone"))


def test_a_converted_checkpoint_is_a_base(run, configure, tmp_path):
    convert.main([str(run / "model_final.pth"), str(tmp_path / "base")])
    trainer = DefaultTrainer(configure(tmp_path / "next", "VIDEO.BASE", tmp_path / "base"))
    trained = weights(run / "model_final.pth")
    torch.testing.assert_close(dict(trainer.model.state_dict()), dict(trained), atol=0, rtol=0)

    convert.main([str(tmp_path / "base"), str(tmp_path / "flat"), "--deflate"])
    assert not load_unet(tmp_path / "flat").unet.conv_out.temporal_conv.bias.any()


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("name", ["encode", "convert"])
def test_the_commands_also_run_as_modules(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"toolkit_video.{name}", run_name="__main__")
    assert f"{name} [" in capsys.readouterr().out


def test_toolkit_sample_needs_no_flag(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["sample", str(run / "model_final.pth")]) == 0
    with Image.open("samples/clips.gif") as gif:
        assert gif.n_frames == 3
    assert cli.main(["sample", str(run / "model_final.pth"), "--class", "cat"]) == 2


def test_the_sample_command_takes_a_solver_and_guidance_flags(run, tmp_path):
    def make(*flags):
        words = ["--output", str(tmp_path / "a.gif"), "--prompt", "cat", "--frames", "1", *flags]
        cli.run(["sample", str(run / "model_final.pth"), *words])
        return (tmp_path / "a.gif").read_bytes()

    usual, ddim = make(), make("--scheduler", "ddim")
    assert usual == make("--scheduler", "dpm_solver") != ddim
    assert make("--negative-prompt", "dog") == make("VIDEO.SAMPLE.NEGATIVE_PROMPT", "dog") != usual
    assert make("--hint-guidance", "2") == make("VIDEO.SAMPLE.HINT_GUIDANCE", "2") != usual
    with pytest.raises(UserError, match="for a generated hint"):
        make("--hint-guidance", "2", "--hint", str(tmp_path / "a.gif"))


def test_stored_latents_train_as_the_cache_that_they_came_from(run, configure, cache, tmp_path):
    for part in "videos", "prompts":
        (tmp_path / "stored/data" / part).mkdir(parents=True)
    for index, clip in enumerate(EncodedClips(cache, frames=6)):
        np.save(tmp_path / f"stored/data/videos/{index}.npy", clip["latents"].double() / 0.18215)
        np.save(tmp_path / f"stored/data/prompts/{index}.npy", clip["text"][None])
    changes = ["DATASETS.TRAIN", tmp_path / "stored", "DATASETS.TEST", tmp_path / "stored"]
    trainer = DefaultTrainer(configure(tmp_path / "run", *changes, "VIDEO.SAMPLE.CLIPS", 1))
    results = trainer.train()
    expected = json.loads((run / "results.json").read_text())["cache"]["loss"]
    assert results["stored"]["loss"] == pytest.approx(expected, rel=1e-3)
    assert trainer.task.info["image_size"] == [16, 16]
    assert (tmp_path / "run/samples/0000003.gif").exists()


def test_held_out_clips_are_sampled_and_clips_that_were_trained_on_are_counted(
    configure, cache, tmp_path
):
    changes = ["DATASETS.VAL_FRACTION", 0.5, "DATASETS.TEST", cache, "SOLVER.MAX_ITER", 1]
    trainer = DefaultTrainer(configure(tmp_path, *changes, "VIDEO.SAMPLE.SCORED", 1))
    results = trainer.train()
    assert results["cache"]["num_trained_on"] == 3
    for name in "held_out", "cache/unseen":
        assert results[name]["num_samples"] == 3 and "consistency" in results[name]
