import copy

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from toolkit_video.layers import Fold, PseudoConv3d, TemporalAttention
from toolkit_video.unet import VideoUNet


def is_temporal(name):
    return "temporal" in name


def inputs(frames=3, size=(6, 6)):
    """Two clips that differ in every frame, in their level and in their text."""
    return torch.randn(2, 9, frames, *size), torch.tensor([17, 803]), torch.randn(2, 5, 16)


def each_frame(unet, x, levels, text):
    frames = x[:, : unet.config.in_channels].unbind(2)
    return torch.stack([unet(frame, levels, text).sample for frame in frames], dim=2)


def perturb(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if is_temporal(name):
                parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def count(state):
    return sum(tensor.numel() for tensor in state.values())


@pytest.mark.parametrize(
    "changes",
    [{}, {"in_channels": 4}, {"use_linear_projection": True, "attention_head_dim": (2, 4)}],
)
@torch.no_grad()
def test_starts_as_the_2d_model_on_every_frame(make_unet, changes):
    batch = inputs(size=(7, 5))  # sides that do not halve evenly
    expected = each_frame(make_unet(**changes), *batch)
    assert expected.std() > 0.1
    torch.testing.assert_close(VideoUNet(make_unet(**changes))(*batch), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("in_channels", [4, 9])
def test_temporal_training_moves_all_temporal_tensors_and_no_other(make_unet, in_channels):
    flat = make_unet(in_channels=in_channels)
    model = VideoUNet(copy.deepcopy(flat))
    model.freeze_spatial()
    before = copy.deepcopy(model.split_state()[1])
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    x, levels, text = inputs()
    for _ in range(3):
        optimizer.zero_grad()
        model(x, levels, text).square().mean().backward()
        optimizer.step()

    spatial, temporal = model.split_state()
    torch.testing.assert_close(spatial, dict(flat.state_dict()), atol=0, rtol=0)
    assert [name for name in before if torch.equal(before[name], temporal[name])] == []
    images = model(x[:, :, 1], levels, text)
    torch.testing.assert_close(
        images, each_frame(flat, x, levels, text)[:, :, 1], atol=2e-5, rtol=0
    )


def test_first_gradients_stop_at_the_zeroed_attention_output(make_unet):
    model = VideoUNet(make_unet(in_channels=4))
    model.freeze_spatial()
    model(*inputs()).square().mean().backward()
    for name, parameter in model.named_parameters():
        if not is_temporal(name):
            assert parameter.grad is None, name
        else:
            blocked = "to_qkv" in name or "norm_temporal" in name
            assert bool(parameter.grad.any()) != blocked, name


@torch.no_grad()
def test_frames_mix_only_once_trained_and_clips_never(make_unet):
    model = VideoUNet(make_unet())
    x, *rest = inputs()
    changed = x.clone()
    changed[0, :, 2] += 1  # the frame next to the other clip in the folded batch

    def differs():
        return ((model(x, *rest) - model(changed, *rest)).abs().amax((1, 3, 4)) > 0).tolist()

    assert differs() == [[False, False, True], [False] * 3]
    perturb(model)
    assert differs() == [[True] * 3, [False] * 3]


@torch.no_grad()
def test_any_number_of_frames(make_unet):
    model = perturb(VideoUNet(make_unet()))
    for frames in (1, 2, 5):
        output = model(*inputs(frames))
        assert output.shape == (2, 4, frames, 6, 6)
        assert output.isfinite().all()


@torch.no_grad()
def test_pseudo_3d_convolution_is_two_3d_convolutions():
    layer = perturb(PseudoConv3d(torch.nn.Conv2d(3, 5, 3, stride=2, padding=1), Fold(4)))
    x = torch.randn(2, 3, 4, 6, 8)
    expected = F.conv3d(x, layer.weight[:, :, None], layer.bias, (1, 2, 2), (0, 1, 1))
    along = layer.temporal_conv
    expected = F.conv3d(expected, along.weight[..., None, None], along.bias, padding=(1, 0, 0))
    actual = layer(x.transpose(1, 2).flatten(0, 1))
    torch.testing.assert_close(actual, expected.transpose(1, 2).flatten(0, 1))


@torch.no_grad()
def test_temporal_attention_is_torchs_and_commutes_with_permuting_frames():
    layer = TemporalAttention(8, heads=2)
    layer.to_out.reset_parameters()
    reference = torch.nn.MultiheadAttention(8, 2, batch_first=True)
    reference.in_proj_weight.copy_(layer.to_qkv.weight)
    reference.out_proj.load_state_dict(layer.to_out.state_dict())
    tokens = torch.randn(2, 4, 5, 8)  # clip, frame, pixel, channel

    def run(x):
        return layer(x.flatten(0, 1), frames=4).view_as(x)

    pixel = tokens[:, :, 3]
    torch.testing.assert_close(run(tokens)[:, :, 3], reference(pixel, pixel, pixel)[0])
    order = [2, 0, 3, 1]
    torch.testing.assert_close(run(tokens[:, order]), run(tokens)[:, order])


def test_recomputed_layers_remember_their_own_clip_length(make_unet):
    plain = perturb(VideoUNet(make_unet()))
    recomputing = copy.deepcopy(plain)
    block = recomputing.unet.mid_block.resnets[0]
    forward = block.forward
    block.forward = lambda *args: checkpoint(forward, *args, use_reentrant=False)
    batches = [inputs(frames=4), inputs(frames=2)]
    for model in (plain, recomputing):
        sum(model(*batch).square().mean() for batch in batches).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (plain, recomputing)))


def test_parameter_counts_of_the_tiny_model(make_unet):
    spatial, temporal = VideoUNet(make_unet()).split_state()
    assert (count(spatial), count(spatial) + count(temporal)) == (789_284, 1_022_456)


@pytest.mark.slow
@torch.no_grad()
def test_stable_diffusions_real_architecture_starts_as_its_2d_model():
    """All 1.1 billion parameters, which take 4.4 GB. Inflation reuses the 2-D tensors."""
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(in_channels=9, cross_attention_dim=768)
    x, levels, text = torch.randn(1, 9, 1, 16, 8), torch.tensor([499]), torch.randn(1, 77, 768)
    expected = each_frame(unet, x, levels, text)
    model = VideoUNet(unet)
    assert count(model.state_dict()) == 1_100_578_616 and expected.std() > 0.1
    ran = []
    for name, module in model.named_modules():
        if name.endswith(("temporal_conv", "attn_temporal")):
            module.register_forward_hook(lambda module, *_: ran.append(module))
    torch.testing.assert_close(model(x, levels, text), expected, atol=2e-5, rtol=0)
    assert len(set(ran)) == 66 + 16


@pytest.mark.parametrize(
    ("in_channels", "flat", "hint"), [(9, 859_535_364, 0), (4, 859_520_964, 14_400)]
)
def test_parameter_counts_of_stable_diffusion(in_channels, flat, hint):
    from diffusers import UNet2DConditionModel

    with torch.device("meta"):
        model = VideoUNet(UNet2DConditionModel(in_channels=in_channels, cross_attention_dim=768))
    spatial, temporal = model.split_state()

    def part(word):
        return {name: tensor for name, tensor in temporal.items() if word in name}

    assert (count(spatial), len(spatial)) == (flat, 686)
    assert count(model.state_dict()) == 1_100_578_616
    assert count(temporal) == 241_043_252 + hint
    assert (count(part("temporal_conv")), len(part("temporal_conv.weight"))) == (191_444_212, 66)
    assert (count(part("attn_temporal")), len(part("to_qkv"))) == (49_574_080, 16)
    assert count(part("norm_temporal")) == 24_960
