import av
import pytest
import torch
from PIL import Image, ImageSequence

from toolkit.config import Timeline
from toolkit.utils import UserError
from toolkit_video.batches import Batch
from toolkit_video.media import write_clip
from toolkit_video.metrics import consistency
from toolkit_video.sampling import Prompts
from toolkit_video.schedule import flat_cosine


@pytest.fixture
def clips(codec):
    """One clip whose latents reach beyond ±1, so that clipping would show."""
    return Batch(3 * torch.randn(1, 4, 2, 3, 3), torch.ones(1, 12, 16), [0], codec)


class Recorder:
    """A denoiser that keeps its inputs, and predicts zeros."""

    def __init__(self):
        self.inputs = []

    def __call__(self, x, timesteps, text):
        self.inputs.append(x)
        self.timesteps = timesteps
        return torch.zeros_like(x[:, :4])


def test_the_schedule_and_the_loss_are_stable_diffusions(make_diffusion, clips):
    diffusion, model = make_diffusion(), Recorder()
    kept = diffusion.scheduler.alphas_cumprod
    torch.testing.assert_close(kept[[0, 499, 999]], torch.tensor([0.99915, 0.2776694, 0.004660095]))
    errors, noise = diffusion.errors(model, clips), clips.noise("loss")
    noisy = (
        kept[model.timesteps].sqrt() * clips.latents + (1 - kept[model.timesteps]).sqrt() * noise
    )
    torch.testing.assert_close(model.inputs[0][:, :4], noisy)
    torch.testing.assert_close(errors[0], noise[0].transpose(0, 1).flatten(1).square().mean(1))


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction"])
def test_a_perfect_denoiser_has_no_loss_and_samples_its_clip(make_diffusion, clips, kind):
    diffusion = make_diffusion("VIDEO.SAMPLE.STEPS", 5, prediction_type=kind, set_alpha_to_one=True)
    clean = clips.latents

    def perfect(x, level, text):
        kept = diffusion.scheduler.alphas_cumprod[level]
        noise = (x[:, :4] - kept.sqrt() * clean) / (1 - kept).sqrt()
        return noise if kind == "epsilon" else kept.sqrt() * noise - (1 - kept).sqrt() * clean

    assert diffusion.errors(perfect, clips).max() < 1e-10
    sample = diffusion.sample(perfect, clips, 1, "clip")
    torch.testing.assert_close(sample, clean, atol=1e-4, rtol=0)


def test_guided_ddim_follows_its_formula(make_diffusion, clips):
    def model(x, level, text):
        assert (x[:, 5:] == clips.latents[:, :, :1]).all()  # both passes see the hint
        return 0.5 * x[:, :4] + (0.1 if (text == 1).all() else -0.1)

    diffusion, expected = make_diffusion("VIDEO.SAMPLE.STEPS", 4), clips.noise("clip")
    kept = diffusion.scheduler.alphas_cumprod
    for now, then in [(751, 501), (501, 251), (251, 1), (1, 0)]:
        noise = 0.5 * expected - 0.1 + 9 * 0.2
        clean = (expected - (1 - kept[now]).sqrt() * noise) / kept[now].sqrt()
        expected = kept[then].sqrt() * clean + (1 - kept[then]).sqrt() * noise
    torch.testing.assert_close(diffusion.sample(model, clips, 9, "clip"), expected)


def test_hint_spacing_need_not_divide_the_clip(clips):
    numbered = clips._replace(latents=torch.arange(7.0).view(7, 1, 1).expand(1, 4, 7, 3, 3))
    assert numbered.hints(3)[0, 1, :, 0, 0].tolist() == [0, 0, 0, 3, 3, 3, 6]
    assert numbered.hints(0)[0, 1, :, 0, 0].tolist() == [0] * 7


def test_masked_pixels_never_reach_the_model(make_diffusion, codec, tmp_path):
    mask = Image.new("L", (16, 16))
    mask.paste(255, (0, 0, 6, 16))
    mask.save(tmp_path / "mask.png")
    model = Recorder()
    for secret in ("red", "blue"):
        hint = Image.new("RGB", (16, 16), "green")
        hint.paste(secret, mask=mask)
        hint.save(tmp_path / "hint.png")
        hints = [tmp_path / "hint.png"]
        prompts = Prompts(make_diffusion(), codec, ["cat"], hints, (16, 16), tmp_path / "mask.png")
        assert prompts.animate(model, 0, 0).shape == (1, 3, 3, 16, 16)
    assert torch.equal(*model.inputs)
    assert model.inputs[0][0, 4].mean((0, 1)).tolist() == [1, 1, 1, 0, 0, 0, 0, 0]


def test_a_missing_hint_is_drawn_by_the_2d_model(make_diffusion, codec):
    model = Recorder()
    Prompts(make_diffusion(), codec, ["cat"], [], (16, 16)).animate(model, 0, 0)
    image, clip = model.inputs
    assert (image.ndim, image[:, 4].mean(), clip[:, 4].mean()) == (4, 1, 0)
    torch.testing.assert_close(clip[:, 5:, 2], image[:, :4], rtol=1e-3, atol=0)
    with pytest.raises(UserError, match="takes 2"):
        Prompts(make_diffusion("VIDEO.HINT_SPACING", 2), codec, ["cat"], [], (16, 16))


def test_consistency_tells_motion_from_stillness_and_flicker():
    scene = torch.rand(1, 30, 30)
    gliding = torch.stack([scene[:, i : i + 20, 2 * i : 2 * i + 20] for i in range(4)])
    still, flicker = gliding[:1].expand_as(gliding), torch.rand_like(gliding)
    scores = consistency(torch.stack([gliding, still, 0 * still, flicker]))
    assert scores["consistency"][:3].tolist() == pytest.approx([1, 1, 0])
    assert scores["consistency"][3] < 0.2
    assert scores["motion"][:3].tolist() == pytest.approx([5**0.5, 0, 0])


def test_gif_and_mp4_hold_the_frames(tmp_path):
    clip = torch.tensor([0, 100, 200], dtype=torch.uint8).view(3, 1, 1, 1).expand(3, 3, 33, 35)
    write_clip(tmp_path / "a.gif", clip, fps=5)
    write_clip(tmp_path / "a.mp4", clip, fps=5)
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.info["duration"] == 200
        assert [f.convert("L").getpixel((9, 9)) for f in ImageSequence.Iterator(gif)] == [
            0,
            100,
            200,
        ]
    with av.open(str(tmp_path / "a.mp4")) as video:
        assert video.streams.video[0].average_rate == 5
        levels = [frame.to_image().getpixel((9, 9))[0] for frame in video.decode(video=0)]
    assert levels == pytest.approx([0, 100, 200], abs=3)


def test_the_decay_ends_with_the_run():
    timeline = Timeline(1000, warmup=100)
    half = flat_cosine(timeline, "50%")
    assert [half(step) for step in (100, 500, 750, 1000)] == pytest.approx([1, 1, 0.50005, 1e-4])
    assert flat_cosine(timeline, "100%")(550) == pytest.approx(0.50005)
    assert flat_cosine(timeline)(999) == 1
