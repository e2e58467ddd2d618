import subprocess
import sys

import numpy as np
import pytest

from toolkit import cli
from toolkit.data import read_image
from toolkit.utils import UserError
from toolkit_diffusion import DiffusionTask


def main(words):
    cli.run(["sample", *words])


@pytest.fixture(scope="module")
def checkpoint(train):
    trainer = train("SAMPLING.SAMPLER", "euler_ancestral", "SOLVER.BASE_LR", 0.05)
    return str(trainer.output_dir / "model_final.pth")


@pytest.fixture
def sample(checkpoint, tmp_path_factory):
    def sample(*flags, run=main):
        folder = tmp_path_factory.mktemp("samples")
        run([checkpoint, "--output", str(folder), "--count", "5", *flags])
        assert (folder / "grid.png").exists()
        return np.stack([np.array(read_image(path)) for path in sorted(folder.glob("0*.png"))])

    return sample


def same(first, second):
    """Up to the rounding of kernels that depend on the batch size."""
    return first.shape == second.shape and np.abs(first.astype(int) - second).max() <= 1


def test_a_sample_depends_on_its_number_and_not_its_batch(sample):
    images = sample()
    assert images.shape == (5, 8, 16, 3)
    assert same(sample("--batch-size", "2", "--count", "3"), images[:3])
    assert not same(sample("--seed", "1"), images)
    assert not same(sample("SAMPLING.STEPS", "2"), images)


def test_classes_by_name_or_number(sample):
    images, light = sample(), sample("--class", "LIGHT")
    assert same(light[1::2], images[1::2]) and not same(light, images)
    assert same(sample("--class", "0", "--class", "light"), images)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--class", "lihgt"], "Did you mean light"),
        (["--text", "a cat"], "--text does not apply"),
        (["--frames", "3"], "--frames does not apply"),
        (["INPUT.MEAN", "0.9"], "Remove INPUT.MEAN"),
        (["--batch-size", "0"], "at least 1"),
    ],
)
def test_mistakes_are_refused(sample, flags, message):
    with pytest.raises(UserError, match=message):
        sample(*flags)


def test_files_are_not_overwritten(checkpoint, photos):
    with pytest.raises(UserError, match="not an empty folder"):
        main([checkpoint, "--output", str(photos)])


@pytest.mark.slow
def test_two_processes_draw_the_same_samples(sample):
    def command(words):
        subprocess.run([sys.executable, "-m", "toolkit", "sample", *words], check=True)

    assert same(sample("--num-procs", "2", run=command), sample())


def test_the_flags_stand_for_the_sampling_keys(sample):
    by_keys = sample("SAMPLING.STEPS", "2", "SAMPLING.GUIDANCE", "4")
    assert np.array_equal(sample("--steps", "2", "--guidance", "4"), by_keys)


def test_toolkit_sample_needs_no_flag(checkpoint, train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    needs_an_image = train("DIFFUSION.IMAGE_CONDITION", "grayscale").output_dir / "model_final.pth"
    for path, folder in (checkpoint, "samples"), (str(needs_an_image), "samples-2"):
        assert cli.main(["sample", path]) == 0
        assert len(list((tmp_path / folder).glob("0*.png"))) == 64


def test_help_lists_the_flags_of_this_model_only(checkpoint, capsys):
    main([checkpoint, "--help"])
    flags = capsys.readouterr().out.partition("examples:")[0]
    assert "--class" in flags and "--steps" in flags
    assert "--text" not in flags and "--frames" not in flags


def test_a_plugin_adds_a_flag_that_may_stand_anywhere(checkpoint, monkeypatch):
    def add_sample_flags(task, parser):
        parser.add_argument("--truncation", type=float)

    def write_samples(task, request):
        seen.append((request.truncation, request.seed, task.cfg.SAMPLING.STEPS))

    seen = []
    monkeypatch.setattr(DiffusionTask, "add_sample_flags", add_sample_flags)
    monkeypatch.setattr(DiffusionTask, "write_samples", write_samples)
    main(["--truncation", "-0.5", checkpoint, "SAMPLING.STEPS", "7", "--seed=3"])
    main([checkpoint, "--truncation=2", "SAMPLING.STEPS=9"])
    assert seen == [(-0.5, 3, 7), (2, 0, 9)]
