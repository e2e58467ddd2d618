import pytest
import torch
from torch.testing import assert_close

from toolkit.utils import UserError
from toolkit_video.batches import Batch
from toolkit_video.sampling import Prompts


@pytest.fixture
def clips(codec):
    return Batch(torch.full((2, 4, 2, 16, 16), 7.0), torch.ones(2, 12, 16), [1, 2], codec)


def solver(name, steps=1, **options):
    return "VIDEO.SAMPLE.SCHEDULER", {"NAME": name, "ARGS": options}, "VIDEO.SAMPLE.STEPS", steps


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction"])
@pytest.mark.parametrize(
    "name", ["ddim", "dpm_solver", "euler", "euler_ancestral", "heun", "pndm", "unipc"]
)
def test_each_solver_samples_the_gaussian_of_an_exact_denoiser(make_diffusion, clips, name, kind):
    diffusion = make_diffusion(*solver(name, 100), prediction_type=kind)

    def exact(x, level, text):
        """For N(0, 2²), which clipping would spoil."""
        assert (x[:, 5:] == 7).all()
        kept = diffusion.scheduler.alphas_cumprod[int(level[0])]
        noise = (1 - kept).sqrt() * x[:, :4] / (1 + 3 * kept)
        return noise if kind == "epsilon" else -3 * kept.sqrt() * noise

    drawn = diffusion.sample(exact, clips, 1, "clip")
    assert drawn.std().item() == pytest.approx(2, abs=0.1)
    assert torch.equal(diffusion.sample(exact, clips, 1, "clip"), drawn)


def test_dpm_solver_is_the_second_order_midpoint_rule_on_clean_estimates(make_diffusion, clips):
    diffusion = make_diffusion(*solver("dpm_solver", 20))
    levels = diffusion.timesteps(20)
    kept = diffusion.scheduler.alphas_cumprod.double()[levels]
    signal, spread = kept.sqrt(), (1 - kept).sqrt()
    gaps = (signal / spread).log().diff()
    x = clips.noise("clip")
    estimates = []
    for i in range(20):
        estimates.append((x - spread[i] * x.tanh()) / signal[i])
        if i < 19:
            trend = (estimates[-1] - estimates[-2]) * gaps[i] / gaps[i - 1] / 2 if i else 0
            pull = -signal[i + 1] * (-gaps[i]).expm1()
            x = spread[i + 1] / spread[i] * x + pull * (estimates[-1] + trend)

    def model(x, level, text):
        return x[:, :4].tanh()

    actual = diffusion.sample(model, clips, 1, "clip")
    assert_close(actual, estimates[-1], atol=1e-3, rtol=1e-3)


def test_options_reach_the_solver_but_cannot_change_the_schedule(make_diffusion):
    trailing = make_diffusion(*solver("dpm_solver", timestep_spacing="trailing"))
    assert trailing.timesteps(4) == [999, 749, 499, 249]
    for options in {"beta_end": 0.02}, {"prediction_type": "v_prediction"}:
        with pytest.raises(UserError, match="would not follow the noise schedule"):
            make_diffusion(*solver("euler", **options))
    with pytest.raises(UserError, match="would not follow the noise schedule"):
        make_diffusion(*solver("pndm"), rescale_betas_zero_snr=True)


@pytest.mark.parametrize(("hint_guidance", "of_hint"), [("auto", 5), (2, 2), (0, 0)])
def test_the_negative_prompt_and_the_hints_own_guidance(
    make_diffusion, codec, monkeypatch, hint_guidance, of_hint
):
    keys = ["VIDEO.SAMPLE.GUIDANCE", 5, "VIDEO.SAMPLE.HINT_GUIDANCE", hint_guidance]
    diffusion, outputs = make_diffusion(*keys, "VIDEO.SAMPLE.NEGATIVE_PROMPT", "dog"), []
    cat, dog = codec.encode_text(["cat", "dog"])

    def model(x, level, text):
        """1 for the prompt and 0 for the negative one, so guidance gives its own scale."""
        is_cat, is_dog = (torch.allclose(text[0], each, atol=1e-5) for each in (cat, dog))
        assert is_cat != is_dog
        return torch.full_like(x[:, :4], float(is_cat))

    def sample(*arguments):
        result = type(diffusion).sample(diffusion, *arguments)
        outputs.append(result.mean().item())
        return result

    diffusion.sample = sample
    monkeypatch.setattr(Batch, "noise", lambda clips, purpose: torch.zeros_like(clips.latents))
    Prompts(diffusion, codec, ["cat"], [], (4, 4)).animate(model, 0, 0)
    first, last = diffusion.scheduler.alphas_cumprod[[1, 0]].tolist()
    one_step = (1 - last) ** 0.5 - (last * (1 - first) / first) ** 0.5
    assert outputs == pytest.approx([of_hint * one_step, 5 * one_step], rel=1e-3)
