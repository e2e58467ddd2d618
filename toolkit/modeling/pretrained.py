"""The models of timm and torchvision, by the names `timm/NAME[.TAG]` and `torchvision/NAME[.TAG]`.

The models are the libraries' own modules without a wrapper, so a trained state dict can be loaded
back into the library's model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import nn

from toolkit.config.section import to_plain
from toolkit.utils import Settings, Size, UserError, did_you_mean, map_leaves, require

from .features import get_head

_weights_wanted = ContextVar("pretrained_weights_wanted", default=True)


@contextmanager
def skip_pretrained_weights() -> Iterator[None]:
    """Build library models without downloading their weights, inside a `with` block.

    Use this when a checkpoint is about to overwrite the weights anyway. A model that loads
    published weights itself can take part by calling `pretrained_weights_wanted`.
    """
    token = _weights_wanted.set(False)
    try:
        yield
    finally:
        _weights_wanted.reset(token)


def pretrained_weights_wanted() -> bool:
    """Tell a model that loads published weights itself whether it needs to load them.

    Returns:
        False inside a `skip_pretrained_weights` block, and True otherwise.
    """
    return _weights_wanted.get()


def find_library_model(name: str) -> Callable[..., nn.Module] | None:
    """The builder of a library's model, or None if `name` does not start with a library."""
    library, _, model = name.partition("/")
    if library.lower() == "timm":
        return partial(timm_model, _timm_name(model))
    if library.lower() == "torchvision":
        _torchvision_weights(model)
        return partial(torchvision_model, model)
    return None


def model_preprocessing(model: str | Settings, settings: Settings | None = None) -> Settings:
    """Look up the preprocessing that a model's pretrained weights expect, without a download.

    Args:
        model: a model's name, such as `timm/resnet18`, or its `NAME` and `ARGS`, such as
            `cfg.MODEL`. A library model among the arguments, at any depth, then counts too.
        settings: `cfg.INPUT`, whose keys decide where several library models disagree.

    Returns:
        An empty dict if no model is from timm or torchvision. Otherwise a dict with the keys
        `image_size` (height and width in pixels), `in_channels`, `mean` and `std` (per channel, on
        the 0-1 scale), `interpolation` and `crop_fraction`. For evaluation, an image is resized to
        cover `image_size / crop_fraction` and then cropped to `image_size` at its centre.

    Raises:
        UserError: if the library has no such model or weights, timm is needed and not installed, or
            two models expect different inputs and `settings` does not choose.
    """
    if isinstance(model, str):
        return _library_preprocessing(model)
    names: list[str] = []
    map_leaves(
        names.append,
        lambda part: isinstance(part, str),
        to_plain([model["NAME"], model.get("ARGS")]),
    )
    found = {}
    for name in names:
        # A text that only looks like a model's name may be a path, or a plugin's own model.
        with suppress(UserError):
            if expected := _library_preprocessing(name):
                found[name] = expected
    for field, key in ("image_size", "SIZE"), ("mean", "MEAN"), ("std", "STD"):
        wishes = {str(expected[field]): name for name, expected in found.items()}
        if len(wishes) > 1 and not (settings or {}).get(key):
            listed = ", and ".join(f"{name} expects {wish}" for wish, name in wishes.items())
            raise UserError(f"MODEL has several pretrained parts: {listed}. Set INPUT.{key}.")
    return next(iter(found.values()), {})


def _library_preprocessing(name: str) -> Settings:
    library, _, model = name.partition("/")
    if library.lower() == "timm":
        spec = require("timm", extra="pretrained").get_pretrained_cfg(_timm_name(model))
        size = spec.input_size[1:]
        fraction = spec.crop_pct
        interpolation = spec.interpolation
    elif library.lower() == "torchvision":
        spec = _torchvision_weights(model)[1].transforms()
        size = spec.crop_size * 2
        fraction = spec.crop_size[0] / spec.resize_size[0]
        interpolation = spec.interpolation.value
    else:
        return {}
    return {
        "image_size": list(size),
        "in_channels": len(spec.mean),
        "mean": list(map(float, spec.mean)),
        "std": list(map(float, spec.std)),
        "interpolation": interpolation,
        "crop_fraction": float(fraction),
    }


def timm_model(
    name: str,
    /,
    num_classes: int = 1000,
    in_channels: int = 3,
    image_size: Size | None = None,
    pretrained: bool = True,
    frozen: bool = False,
    options: Settings | None = None,
) -> nn.Module:
    """Build a timm model. A config selects it as `timm/NAME[.TAG]`.

    Args:
        name: timm's name for the model, optionally with the tag of its weights.
        num_classes: the number of logits. The pretrained head is kept only if it has this size.
        in_channels: the number of channels in an image.
        image_size: the (height, width) of the images in pixels. It is passed on only to models with
            a fixed input size, such as ViTs.
        pretrained: start from the published weights, which are downloaded once and cached.
        frozen: train only the head, and keep the model in eval mode.
        options: further arguments of `timm.create_model`, such as `drop_path_rate`.

    Returns:
        timm's own module, which maps images (N, C, H, W) to logits (N, `num_classes`).

    Raises:
        UserError: if timm is not installed, or the weights do not exist or cannot be downloaded.
        ValueError: if `options` has an argument that the model does not take.
    """
    timm = require("timm", extra="pretrained")
    spec = timm.get_pretrained_cfg(name)
    if pretrained and not spec.has_weights:
        raise UserError(f"timm has no weights for {name}. Set MODEL.ARGS.pretrained false.")
    arguments: Settings = {"num_classes": num_classes, "in_chans": in_channels}
    if image_size and spec.fixed_input_size:
        arguments["img_size"] = tuple(image_size)
    with _explaining(f"timm/{name}"):
        model = timm.create_model(
            name, pretrained and _weights_wanted.get(), **arguments | (options or {})
        )
    return _freeze_backbone(model) if frozen else model


def torchvision_model(
    name: str,
    /,
    num_classes: int = 1000,
    in_channels: int = 3,
    image_size: Size | None = None,
    pretrained: bool = True,
    frozen: bool = False,
    options: Settings | None = None,
) -> nn.Module:
    """Build a torchvision classifier. A config selects it as `torchvision/NAME[.TAG]`.

    Args:
        name: torchvision's name for the model, optionally with the tag of its weights.
        num_classes: the number of logits. The pretrained head is kept only if it has this size.
        in_channels: the number of channels in an image, which must be 3.
        image_size: the (height, width) of the images in pixels. Only ViTs use it: they need square
            images, and with `pretrained` the size that they were trained at.
        pretrained: start from the published weights, which are downloaded once and cached.
        frozen: train only the head, and keep the model in eval mode.
        options: further arguments of `torchvision.models.get_model`.

    Returns:
        torchvision's own module, which maps images (N, 3, H, W) to logits (N, `num_classes`).

    Raises:
        UserError: if the model or the tag is unknown, or the weights cannot be downloaded.
        ValueError: if `in_channels`, `image_size` or `options` does not suit the model.
    """
    from torchvision.models import get_model

    architecture, weights = _torchvision_weights(name)
    if in_channels != 3:
        raise ValueError(
            f"torchvision's models take 3 channels, not {in_channels}. Use a timm/ model, whose "
            "first layer adapts to any number, or pick three with INPUT.BANDS"
        )
    # torchvision changes some architectures when it is asked for weights. Build those the same way
    # with and without weights, so that a checkpoint fits a model rebuilt without the download.
    arguments: Settings = {"num_classes": num_classes}
    if architecture in ("googlenet", "inception_v3"):
        arguments.update(aux_logits=False, transform_input=True, init_weights=False)
    if architecture.startswith("vit_"):
        native = weights.meta["min_size"][0]
        height, width = image_size or (native, native)
        if height != width or (pretrained and height != native):
            raise ValueError(
                f"{name} takes {native}x{native} images, not {height}x{width}; "
                "timm's ViTs take any size"
            )
        arguments["image_size"] = height
    with _explaining(f"torchvision/{name}"):
        model = get_model(architecture, **arguments | (options or {}))
        if pretrained and _weights_wanted.get():
            published = get_model(architecture, weights=weights)
            head = get_head(model)
            their_head = get_head(published)
            if head.weight.shape != their_head.weight.shape:
                their_head.weight = head.weight
                their_head.bias = head.bias
            # The published model may have auxiliary heads, which this one lacks.
            if model.load_state_dict(published.state_dict(), strict=False).missing_keys:
                raise ValueError("the published weights lack layers that its options add")
    return _freeze_backbone(model) if frozen else model


def _freeze_backbone(model: nn.Module) -> nn.Module:
    model.requires_grad_(False)
    get_head(model).requires_grad_(True)
    model.register_forward_pre_hook(_leave_training_mode)
    return model


def _leave_training_mode(model: nn.Module, _: object) -> None:
    """Keep BatchNorm statistics fixed and dropout off, even after a call of `train()`."""
    if model.training:
        model.eval()


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    """Explain a failed download, or an option that the model does not take."""
    try:
        yield
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The weights of {name} could not be downloaded ({reason}). Run once with a "
            "connection, which caches them, or set MODEL.ARGS.pretrained false and give a file "
            "as MODEL.WEIGHTS."
        ) from error
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise ValueError(f"check its options: {error}") from error


def _timm_name(name: str) -> str:
    """timm's own spelling of `name`."""
    timm = require("timm", extra="pretrained")
    known = {known.lower(): known for known in (*timm.list_models(), *timm.list_pretrained())}
    if name.lower() not in known:
        raise UserError(f"timm has no model named {name!r}. {did_you_mean(name, known)}".rstrip())
    return known[name.lower()]


def _torchvision_weights(name: str) -> tuple[str, Any]:
    """The architecture's name and torchvision's entry for the weights, from `NAME[.TAG]`."""
    from torchvision import models

    architecture, _, tag = name.lower().partition(".")
    known = models.list_models(module=models)
    if architecture not in known:
        hint = did_you_mean(architecture, known)
        raise UserError(f"torchvision has no classifier named {architecture!r}. {hint}".rstrip())
    choices = models.get_model_weights(architecture).__members__
    tag = tag.upper() or "DEFAULT"
    if tag not in choices:
        raise UserError(
            f"torchvision's {architecture} has no weights named {tag!r}. "
            f"Choose from: {', '.join(choices)}."
        )
    return architecture, choices[tag]
