"""The `VIEWS` and `BANK` keys."""

from collections.abc import Sequence

from toolkit.config import CfgNode
from toolkit.data import View
from toolkit.utils import Size, UserError


def add_config(cfg: CfgNode) -> None:
    """Add the `VIEWS` and `BANK` keys to a config. The toolkit calls this when it loads the plugin.

    Args:
        cfg: the config to extend in place.
    """
    cfg.VIEWS = CfgNode()
    define = cfg.VIEWS.define
    define(
        "COUNT", 2, "The number of large views of each image. A teacher sees only these.", minimum=1
    )
    define(
        "SIZE",
        (),
        "The size of a large view in pixels, as one side or as height and width. If it is empty, "
        "the input size is used.",
        int,
        minimum=1,
    )
    define(
        "SMALL_COUNT",
        0,
        "The number of additional small views of each image (multi-crop).",
        minimum=0,
    )
    define(
        "SMALL_SIZE",
        (),
        "The size of a small view in pixels. If it is empty, each side is half of a large view's.",
        int,
        minimum=1,
    )
    define(
        "SMALL_SCALE",
        (0.05, 0.4),
        "The smallest and the largest fraction of an image's area that a small view shows.",
    )
    cfg.BANK = CfgNode()
    cfg.BANK.define_component(
        "DATASET",
        "",
        "The labelled images among which the kNN score looks for neighbours. If it is empty, "
        "`DATASETS.TRAIN` is used.",
        "dataset",
    )
    cfg.BANK.define(
        "K",
        20,
        "The number of nearest neighbours that vote on an image's class.",
        minimum=1,
        situational=True,
    )
    cfg.BANK.define(
        "TEMPERATURE",
        0.07,
        "The neighbours' votes are weighted by a softmax of their cosine similarities divided by "
        "this value.",
        minimum=1e-6,
        situational=True,
    )


def configured_views(cfg: CfgNode, input_size: Size) -> list[View]:
    """The views that `VIEWS` describes: the large ones, followed by the small ones."""
    keys = cfg.VIEWS
    if keys.COUNT + keys.SMALL_COUNT < 2:
        raise UserError("An image needs two views to compare. Raise VIEWS.COUNT or SMALL_COUNT.")
    if not cfg.INPUT.AUGMENTATIONS:
        raise UserError(
            "INPUT.AUGMENTATIONS is empty, so an image's views would be the same, and teach "
            "nothing. Start from the recipe self_supervised/base, which lists the usual ones."
        )
    large = _size(keys, "SIZE", input_size)
    views = [View(large)] * keys.COUNT
    if keys.SMALL_COUNT:
        scale = keys.SMALL_SCALE
        if len(scale) != 2 or not 0 < scale[0] <= scale[1] <= 1:
            raise UserError(
                "VIEWS.SMALL_SCALE must be [low, high] with 0 < low <= high <= 1, not "
                f"{list(scale)}."
            )
        small = _size(keys, "SMALL_SIZE", [side // 2 or 1 for side in large])
        views += [View(small, scale)] * keys.SMALL_COUNT
    return views


def _size(keys: CfgNode, name: str, default: Sequence[int]) -> Size:
    sides = keys[name] or default
    if len(sides) > 2:
        raise UserError(f"VIEWS.{name} must be one side or [height, width], not {list(sides)}.")
    return sides[0], sides[-1]
