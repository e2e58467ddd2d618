import shutil

import pytest
import torch
from torch.testing import assert_close

from toolkit.engine import load_task
from toolkit.utils import UserError
from toolkit_diffusion import Condition
from toolkit_hsivi import Hierarchy
from toolkit_hsivi.hierarchy import time_grid
from toolkit_hsivi.unet_teachers import pipeline

ON_IMAGES = [
    *("DATASETS.TEST", "fashion_mnist_sample_test", "TEST.EVALUATORS", "[]", "TEST.MAX_BATCHES", 1),
    *("TEST.IMS_PER_BATCH", 10, "FID.EXTRACTOR", "pixels", "SOLVER.IMS_PER_BATCH", 4),
]


def karras(checkpoint, **options):
    extra = "".join(f", {name}: {value}" for name, value in options.items())
    return ["HSIVI.TEACHER", f"{{NAME: karras, ARGS: {{checkpoint: {checkpoint}{extra}}}}}"]


def draw(checkpoint):
    return load_task(checkpoint).draw_samples(range(3), 0, 3)


def test_a_class_conditional_karras_teacher(train):
    source = train("DATASETS.TEST", "[]", "SOLVER.BASE_LR", 0.05, recipe="diffusion/smoke")
    run = train(*karras(source.final, guidance=2), *ON_IMAGES, "HSIVI.GAMMA_PER_ELEMENT", True)
    assert run.model.log_gamma.shape == (5, 1, 28, 28) and len(run.task.classes) == 10
    assert set(run.results) == {"fashion_mnist_sample_test", "fashion_mnist_sample_test_ddim5"}
    assert run.model.network.guidance == 1

    # At t = 288, alpha bar is 0.423346: the noisy image is a times Karras's, with sigma = s / a.
    a, s = 0.423346**0.5, (1 - 0.423346) ** 0.5
    x, labels = torch.randn(2, 1, 28, 28), torch.tensor([3, 7])
    denoise = load_task(source.final).model.guided(Condition(labels=labels), 2)
    noise = run.task.teacher(x, torch.tensor([288, 288]), labels)
    assert_close((x - s * noise) / a, denoise(x / a, torch.full((2,), s / a)), atol=1e-4, rtol=0)

    with pytest.raises(UserError, match=r"belongs in HSIVI\.TEACHER"):
        train("HSIVI.WARM_START", source.final)
    expected = draw(run.final)
    shutil.rmtree(source.output_dir)
    assert torch.equal(draw(run.final), expected)


def test_a_trained_toy_teacher(train):
    small = ["DATASETS.TRAIN.0.ARGS.count", 5000, "SOLVER.IMS_PER_BATCH", 256, "SOLVER.WARMUP", 10]
    source = train(*small, "SOLVER.MAX_ITER", 200, recipe="hsivi/toy_teacher")
    run = train(*karras(source.final), "SAMPLING.EVAL_COUNT", 5000, recipe="hsivi/toy")
    assert run.results["toy_points_ddim10"]["jensen_shannon"] < 0.2
    with pytest.raises(UserError, match="holds a hsivi task"):
        train(*karras(run.final))


def save_pipeline(folder, prediction_type="epsilon"):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
    )
    scheduler = diffusers.DDPMScheduler(beta_end=0.012, prediction_type=prediction_type)
    unet.save_pretrained(folder / "unet")
    scheduler.save_pretrained(folder / "scheduler")
    return unet, diffusers.DDIMScheduler.from_config(
        scheduler.config, clip_sample=False, set_alpha_to_one=False
    )


@pytest.mark.slow
@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_an_untrained_sampler_is_the_ddim_of_diffusers(tmp_path, prediction_type):
    unet, ddim = save_pipeline(tmp_path, prediction_type)
    teacher, x = pipeline(tmp_path), torch.randn(2, 1, 8, 8)
    ours = Hierarchy(teacher, teacher.alpha_bars, time_grid("uniform", 5), teacher.shape, eta=0)
    result = ours.sample(lambda: x)
    ddim.set_timesteps(5)
    for t in ddim.timesteps[:-1]:
        x = ddim.step(unet(x, t).sample, t, x).prev_sample
    assert_close(result, x, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_the_cifar10_recipes_on_a_small_diffusers_folder(train, tmp_path):
    save_pipeline(tmp_path / "ddpm")
    for file in list(tmp_path.glob("ddpm/*/*")):  # the flat layout of the early pipelines
        file.rename(tmp_path / "ddpm" / file.name)
    for part in "unet", "scheduler":
        (tmp_path / "ddpm" / part).rmdir()
    small = ["HSIVI.TEACHER.ARGS.folder", str(tmp_path / "ddpm"), "HSIVI.F_LEARNING_TIMES", 2]
    ten = train(*small, *ON_IMAGES, recipe="hsivi/cifar10")
    five = train(*small, *ON_IMAGES, "HSIVI.WARM_START", ten.final, recipe="hsivi/cifar10_5_steps")
    shutil.rmtree(tmp_path / "ddpm")
    assert draw(five.final).shape == (3, 1, 8, 8)
    with pytest.raises(UserError, match="cannot load"):
        pipeline(tmp_path)
