"""The models of timm and torchvision, by the names `timm/NAME[.TAG]` and `torchvision/NAME[.TAG]`.

They are the libraries' own modules, unwrapped, so their state dicts load back into the libraries.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from toolkit.modeling.features import get_head
from toolkit.utils import UserError, did_you_mean, require

_weights_wanted = ContextVar("pretrained_weights_wanted", default=True)


@contextmanager
def skip_pretrained_weights() -> Iterator[None]:
    """Models built inside download nothing. For when a checkpoint is about to fill them."""
    token = _weights_wanted.set(False)
    try:
        yield
    finally:
        _weights_wanted.reset(token)


def pretrained_weights_wanted() -> bool:
    """False inside `skip_pretrained_weights`. For a model that loads published weights itself."""
    return _weights_wanted.get()


def find_library_model(name: str) -> Callable[..., nn.Module] | None:
    """The builder of a library's model, or None if `name` does not start with a library."""
    library, _, model = name.partition("/")
    if library.lower() == "timm":
        return functools.partial(timm_model, _timm_name(model))
    if library.lower() == "torchvision":
        _torchvision_weights(model)
        return functools.partial(torchvision_model, model)
    return None


def model_preprocessing(name: str) -> dict[str, Any]:
    """How the library model `name` expects its images; empty for any other model.

    It needs no download. The keys are `image_size` (H, W), `in_channels`, `mean` and `std` (on
    the 0-1 scale), `interpolation` and `crop_fraction`: for evaluation, an image is resized to
    cover `image_size / crop_fraction`, and its centre is cut out.
    """
    library, _, model = name.partition("/")
    if library.lower() == "timm":
        spec = _timm().get_pretrained_cfg(_timm_name(model))
        size, fraction, interpolation = spec.input_size[1:], spec.crop_pct, spec.interpolation
    elif library.lower() == "torchvision":
        spec = _torchvision_weights(model)[1].transforms()
        size, fraction = spec.crop_size * 2, spec.crop_size[0] / spec.resize_size[0]
        interpolation = spec.interpolation.value
    else:
        return {}
    return {
        "image_size": list(size),
        "in_channels": len(spec.mean),
        "mean": [float(value) for value in spec.mean],
        "std": [float(value) for value in spec.std],
        "interpolation": interpolation,
        "crop_fraction": float(fraction),
    }


def timm_model(
    name: str,
    /,
    num_classes: int = 1000,
    in_channels: int = 3,
    image_size: tuple[int, int] | None = None,
    pretrained: bool = True,
    frozen: bool = False,
    options: dict[str, Any] | None = None,
) -> nn.Module:
    """A timm model. It keeps its pretrained head only if the number of classes is the same.

    Args:
        pretrained: start from the published weights, which are downloaded once.
        frozen: train the head alone, and keep the rest in eval mode.
        options: further arguments of `timm.create_model`, such as `drop_path_rate`.
    """
    timm = _timm()
    spec = timm.get_pretrained_cfg(name)
    if pretrained and not spec.has_weights:
        raise UserError(f"timm has no weights for {name}. Set MODEL.ARGS.pretrained false.")
    arguments = {"num_classes": num_classes, "in_chans": in_channels}
    sized = {"img_size": tuple(image_size)} if image_size and spec.fixed_input_size else {}
    with _explain_download(f"timm/{name}"), _explain_options():
        model = timm.create_model(
            name, pretrained and _weights_wanted.get(), **{**arguments, **sized, **(options or {})}
        )
    return _freeze_backbone(model) if frozen else model


def torchvision_model(
    name: str,
    /,
    num_classes: int = 1000,
    in_channels: int = 3,
    image_size: tuple[int, int] | None = None,
    pretrained: bool = True,
    frozen: bool = False,
    options: dict[str, Any] | None = None,
) -> nn.Module:
    """A torchvision classifier. The arguments are those of `timm_model`."""
    from torchvision.models import get_model

    architecture, weights = _torchvision_weights(name)
    if in_channels != 3:
        raise ValueError(
            f"torchvision's models take 3 channels, not {in_channels}. Use a timm/ model, whose "
            "first layer adapts to any number, or pick three with INPUT.BANDS"
        )
    # Given weights, torchvision changes some architectures. These are built the same either way,
    # so that a checkpoint fits a model that was rebuilt without the download.
    arguments: dict[str, Any] = {"num_classes": num_classes}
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
    with _explain_options():
        model = get_model(architecture, **{**arguments, **(options or {})})
    if pretrained and _weights_wanted.get():
        with _explain_download(f"torchvision/{name}"):
            _copy_weights(get_model(architecture, weights=weights), model)
    return _freeze_backbone(model) if frozen else model


def _copy_weights(source: nn.Module, model: nn.Module) -> None:
    """Fill all of `model` from `source`, except a head of another size."""
    head: Any = get_head(model)
    path = next(path for path, module in model.named_modules() if module is head)
    state, published = model.state_dict(), source.state_dict()
    if published[f"{path}.weight"].shape != head.weight.shape:
        published.update(head.state_dict(prefix=f"{path}."))
    state.update({key: published[key] for key in state})  # in place, to keep its version marks
    model.load_state_dict(state)


def _freeze_backbone(model: nn.Module) -> nn.Module:
    model.requires_grad_(False)
    get_head(model).requires_grad_(True)
    model.register_forward_pre_hook(_leave_training_mode)
    return model


def _leave_training_mode(model: nn.Module, _: Any) -> None:
    """Keep BatchNorm statistics fixed and dropout off, whoever has called `train()`."""
    if model.training:
        model.eval()


@contextmanager
def _explain_download(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The weights of {name} could not be downloaded ({reason}). Run once with a "
            "connection, which caches them, or set MODEL.ARGS.pretrained false and give a file "
            "as MODEL.WEIGHTS."
        ) from error


@contextmanager
def _explain_options() -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise ValueError(f"check its options: {error}") from error


def _timm() -> Any:
    return require("timm", extra="pretrained")


def _timm_name(name: str) -> str:
    """timm's own spelling of `name`."""
    timm = _timm()
    known = {known.lower(): known for known in (*timm.list_models(), *timm.list_pretrained())}
    if name.lower() not in known:
        raise UserError(f"timm has no model named {name!r}. {did_you_mean(name, known)}".rstrip())
    return known[name.lower()]


def _torchvision_weights(name: str) -> tuple[str, Any]:
    """The architecture that `name` means, and the description of its weights."""
    from torchvision import models

    architecture, _, tag = name.lower().partition(".")
    known = models.list_models(module=models)
    if architecture not in known:
        hint = did_you_mean(architecture, known)
        raise UserError(f"torchvision has no classifier named {architecture!r}. {hint}".rstrip())
    choices = models.get_model_weights(architecture).__members__
    if (tag := tag.upper() or "DEFAULT") not in choices:
        raise UserError(
            f"torchvision's {architecture} has no weights named {tag!r}. "
            f"Choose from: {', '.join(choices)}."
        )
    return architecture, choices[tag]
