"""The registry of augmentations, and building those that a config lists."""

import inspect
from typing import Any

from toolkit.config import CfgNode, build_component
from toolkit.config.plugins import plugin_that_offers
from toolkit.data.images.spec import ImageSpec
from toolkit.utils import Registry, UserError, did_you_mean

_KEY = "INPUT.AUGMENTATIONS"


def _torchvision_transforms() -> dict[str, type]:
    from torchvision.transforms import v2

    classes = inspect.getmembers(v2, inspect.isclass)
    return {name: kind for name, kind in classes if issubclass(kind, v2.Transform)}


def _find_in_torchvision(name: str) -> type | None:
    return {known.lower(): kind for known, kind in _torchvision_transforms().items()}.get(
        name.lower()
    )


TRANSFORM_REGISTRY = Registry(
    "transform", _find_in_torchvision, others="any class of torchvision.transforms.v2"
)
"""Factories of a callable on one image, a `BatchTransform` or a `BatchMix`. The classes of
`torchvision.transforms.v2` are found by name too."""


def build_augmentations(cfg: CfgNode, spec: ImageSpec, num_classes: int = 0) -> list[Any]:
    """The transforms of `INPUT.AUGMENTATIONS`."""
    offered = {"cfg": cfg, "image_size": spec.image_size, "in_channels": spec.in_channels}
    offered |= {"num_classes": num_classes} if num_classes else {}
    entries = enumerate(cfg.INPUT.AUGMENTATIONS)
    return [_build(entry, f"{_KEY}.{index}", offered) for index, entry in entries]


def _build(entry: CfgNode, key: str, offered: dict[str, Any]) -> Any:
    if entry.NAME not in TRANSFORM_REGISTRY:
        _refuse_if_misspelt(entry.NAME, key)
    if entry.NAME not in TRANSFORM_REGISTRY or not _is_torchvisions(entry.NAME):
        return build_component(TRANSFORM_REGISTRY, entry, key, **offered)
    if entry.NAME.lower() == "normalize":
        raise UserError(f"{key}: images are normalised for you. Set INPUT.MEAN and INPUT.STD.")
    try:
        return build_component(
            TRANSFORM_REGISTRY, entry, key, size=offered["image_size"], **offered
        )
    except TypeError as error:  # torchvision's other way to refuse an argument
        raise UserError(f"{key} ({entry.NAME}): {error}") from error


def _refuse_if_misspelt(name: str, key: str) -> None:
    """The registry's own hint does not know torchvision's names."""
    known = [*TRANSFORM_REGISTRY.names(), *_torchvision_transforms()]
    if not plugin_that_offers(TRANSFORM_REGISTRY, name) and (hint := did_you_mean(name, known)):
        raise UserError(
            f"{key}: There is no transform named {name!r}. {hint} "
            "If it is yours, name its file in PLUGINS."
        )


def _is_torchvisions(name: str) -> bool:
    return getattr(TRANSFORM_REGISTRY.get(name), "__module__", "").startswith("torchvision.")
