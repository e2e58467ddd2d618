"""The registry of augmentations, and the function that builds those listed in a config."""

import inspect
from typing import Any

from toolkit.config import CfgNode, build_component
from toolkit.config.components import look_up
from toolkit.config.plugins import plugin_that_offers
from toolkit.data.images.spec import ImageSpec
from toolkit.utils import Registry, UserError, did_you_mean
from toolkit.utils.registry import owner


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
"""The augmentations that `INPUT.AUGMENTATIONS` can name.

An entry is a class or function that builds a `BatchTransform`, a `BatchMix` or a callable on one
C×H×W image. It receives `cfg`, `image_size`, `in_channels` and, if the task has classes,
`num_classes`, where its signature names them. The classes of `torchvision.transforms.v2` are found
by name too.
"""


def build_augmentations(cfg: CfgNode, spec: ImageSpec, num_classes: int = 0) -> list[Any]:
    """Build the transforms that `INPUT.AUGMENTATIONS` lists.

    Args:
        cfg: the run's config.
        spec: the preprocessing, whose `image_size` and `in_channels` go to the transforms that have
            such parameters. A torchvision transform's `size` defaults to `image_size`.
        num_classes: the number of classes, or 0 if the task has none.

    Returns:
        The transforms, in the order of the list.

    Raises:
        UserError: if a name is unknown, an argument is wrong, or the list has torchvision's
            `Normalize`. The loaders normalise the images themselves.
    """
    offered = {"cfg": cfg, "image_size": spec.image_size, "in_channels": spec.in_channels}
    offered |= {"num_classes": num_classes} if num_classes else {}
    entries = enumerate(cfg.INPUT.AUGMENTATIONS)
    return [_build(entry, f"INPUT.AUGMENTATIONS.{index}", offered) for index, entry in entries]


def _build(entry: CfgNode, key: str, offered: dict[str, Any]) -> Any:
    name = entry.NAME
    if name not in TRANSFORM_REGISTRY:
        # The registry's own suggestions leave out torchvision's names.
        hint = did_you_mean(name, [*TRANSFORM_REGISTRY.names(), *_torchvision_transforms()])
        if hint and not plugin_that_offers(TRANSFORM_REGISTRY, name):
            raise UserError(
                f"{key}: There is no transform named {name!r}. {hint} "
                "If it is yours, name its file in PLUGINS."
            )
    if not owner(look_up(TRANSFORM_REGISTRY, name, key)).startswith("torchvision."):
        return build_component(TRANSFORM_REGISTRY, entry, key, **offered)
    if name.lower() == "normalize":
        raise UserError(f"{key}: images are normalised for you. Set INPUT.MEAN and INPUT.STD.")
    try:
        return build_component(
            TRANSFORM_REGISTRY, entry, key, size=offered["image_size"], **offered
        )
    except TypeError as error:  # torchvision refuses some arguments with a TypeError.
        raise UserError(f"{key} ({name}): {error}") from error
