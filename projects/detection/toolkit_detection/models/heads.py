"""Adapting a detector's weights to a different set of classes."""

import collections
import logging
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from toolkit.checkpoint import is_toolkit_checkpoint

logger = logging.getLogger(__name__)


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


def adapt_checkpoint(
    state: Mapping[str, Any], model: nn.Module, classes: Sequence[str], source: str
) -> Mapping[str, Any]:
    """Return a checkpoint or a bare state dict with its class layers adapted to `classes`."""
    old = state["info"].get("classes") if is_toolkit_checkpoint(state) else None
    if old == list(classes):
        return state
    layers, fresh = getattr(model, "class_layers", ()), model.state_dict()
    parts = {key: state[key] for key in ("model", "ema", "state_dict") if key in state}
    weights = next(iter(parts.values()), state)
    present = [layer.name for layer in layers if layer.name in weights]
    if any(old or weights[name].shape != fresh[name].shape for name in present):
        report_new_head(source, old, classes)
    if not parts:
        return for_classes(state, fresh, layers, old, classes)
    adapted = {key: for_classes(part, fresh, layers, old, classes) for key, part in parts.items()}
    return {**state, **adapted}


def for_classes(
    weights: Mapping[str, Any],
    fresh: Mapping[str, Tensor],
    layers: Sequence[ClassLayer],
    old: Sequence[str] | None,
    new: Sequence[str],
) -> dict[str, Any]:
    """Return `weights` with its class layers adapted to the classes `new`.

    A class that is also in `old` keeps its rows, and the other classes get their rows from `fresh`.
    If `old` is None, a layer is kept whole if its shape fits, and replaced otherwise.
    """
    adapted = dict(weights)
    for layer in layers:
        if layer.name not in weights:
            continue
        given, result = weights[layer.name], fresh[layer.name].detach().clone()
        if old is None:
            adapted[layer.name] = given if given.shape == result.shape else result
            continue
        sources, places = _slots(old, layer), _slots(new, layer)
        has_old_rows = len(given) * len(places) == len(result) * len(sources)
        # A layer that fails this test is from another architecture. It is left unchanged, so that
        # the checkpoint loader reports the mismatch.
        if has_old_rows and given.shape[1:] == result.shape[1:]:
            earlier = given.reshape(layer.groups, len(sources), -1)
            later = result.view(layer.groups, len(places), -1)
            for place, name in enumerate(places):
                if name in sources:
                    later[:, place] = earlier[:, sources.index(name)]
            adapted[layer.name] = result
    return adapted


def _slots(classes: Sequence[str], layer: ClassLayer) -> list[str | None]:
    """The class of each row in a group, with None for the background."""
    if layer.background == "first":
        return [None, *classes]
    return [*classes, None] if layer.background else [*classes]


def report_new_head(source: str, old: Sequence[str] | None, new: Sequence[str]) -> None:
    known = [name for name in new if name in (old or ())]
    logger.info(
        "New head: %s was trained on other classes, so its class layers are replaced. %d of the %d "
        "classes are among its own, and keep their weights: %s.",
        source,
        len(known),
        len(new),
        textwrap.shorten(", ".join(known) or "none", 120),
    )


def published_facts(names: Mapping[int, str], shorter_side: int = 800) -> dict[str, Any]:
    """The `info` of a task that uses a published model as it is, from its class names by id.

    COCO's detectors have rows for unused ids, which are all called `N/A`. Those stay, since they
    take part in a softmax, and are told apart by their ids.
    """
    counts = collections.Counter(names.values())
    classes = [name if counts[name] == 1 else f"{name} {number}" for number, name in names.items()]
    return {"classes": classes, "category_ids": list(names), "shorter_side": shorter_side}
