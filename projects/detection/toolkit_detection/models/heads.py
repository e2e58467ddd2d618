"""Adapting a detector's weights to a different set of classes."""

import textwrap
from collections import Counter
from collections.abc import Mapping
from typing import Literal, NamedTuple

from torch import Tensor, nn

from toolkit.utils import Info, logger


class ClassLayer(NamedTuple):
    """Describes a parameter whose first dimension has one or more rows for each class.

    A detector lists these in its attribute `class_layers`. When it is fine-tuned on other classes,
    the rows of classes with the same name are kept, and the other rows are initialised afresh.

    Attributes:
        name: the parameter's name in the detector's state dict.
        groups: how many times the sequence of classes repeats, such as once for each anchor.
        background: whether the rows for "no object" come `first` or `last` in each sequence, or
            None if there are none.
    """

    name: str
    groups: int = 1
    background: Literal["first", "last"] | None = None


def for_classes(
    weights: dict[str, Tensor],
    model: nn.Module,
    old: list[str] | None,
    new: list[str],
    source: str,
) -> dict[str, Tensor]:
    """Return the `weights` from `source`, with the class layers adapted to the classes `new`.

    A class that is also in `old` keeps its rows, and the other classes get the model's. If `old` is
    None, a layer is kept whole if its shape fits, and replaced otherwise.
    """
    if old == new:
        return weights
    adapted = {}
    fresh = model.state_dict()
    for name, groups, background in getattr(model, "class_layers", ()):
        if name not in weights:
            continue
        given = weights[name]
        result = fresh[name].clone()
        if old is None:
            if given.shape != result.shape:
                adapted[name] = result
            continue
        sources = _slots(old, background)
        places = _slots(new, background)
        # A layer that fails this test is from another architecture. It is left unchanged, so that
        # the checkpoint loader reports the mismatch.
        if given.shape[1:] == result.shape[1:] and len(given) * len(places) == len(result) * len(
            sources
        ):
            earlier = given.reshape(groups, len(sources), -1)
            later = result.view(groups, len(places), -1)
            for place, slot in enumerate(places):
                if slot in sources:
                    later[:, place] = earlier[:, sources.index(slot)]
            adapted[name] = result
    if adapted:
        known = [name for name in new if name in (old or ())]
        logger.info(
            f"New head: {source} was trained on other classes, so its class layers are replaced. "
            f"{len(known)} of the {len(new)} classes are among its own, and keep their weights: "
            f"{textwrap.shorten(', '.join(known) or 'none', 120)}."
        )
    return {**weights, **adapted}


def _slots(classes: list[str], background: str | None) -> list[str | None]:
    """The class of each row in a group, with None for the background."""
    if background == "first":
        return [None, *classes]
    return [*classes, None] if background else [*classes]


def published_facts(names: Mapping[int, str], shorter_side: int = 800) -> Info:
    """The `info` of a task that uses a published model as it is, from its class names by id.

    COCO's detectors have rows for unused ids, which are all called `N/A`. Those stay, since they
    take part in a softmax, and are told apart by their ids.
    """
    counts = Counter(names.values())
    classes = [name if counts[name] == 1 else f"{name} {number}" for number, name in names.items()]
    return {"classes": classes, "category_ids": list(names), "shorter_side": shorter_side}
