"""Fitting a detector's weights to other classes."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from toolkit.checkpoint import is_toolkit_checkpoint

logger = logging.getLogger(__name__)


class ClassLayer(NamedTuple):
    """A parameter whose first dimension has rows for each class. A model lists `class_layers`.

    Attributes:
        groups: how often the run of classes repeats, as it does for each anchor.
        background: where each run has a place for "no object", if it has one.
    """

    name: str
    groups: int = 1
    background: Literal["first", "last"] | None = None


def adapt_checkpoint(
    state: Mapping[str, Any], model: nn.Module, classes: Sequence[str], source: str
) -> Mapping[str, Any]:
    """A checkpoint or a bare state dict, with the model's `class_layers` fitted to `classes`."""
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
    """`weights` with class layers for the classes `new`. Other entries are left as they are.

    A class that `old` names too keeps its rows, and the other classes get those of `fresh`. If the
    old names are not known, a layer is kept if its shape fits.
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
        # Any other layer is from another architecture, which the loader will say.
        if has_old_rows and given.shape[1:] == result.shape[1:]:
            earlier = given.reshape(layer.groups, len(sources), -1)
            later = result.view(layer.groups, len(places), -1)
            for place, name in enumerate(places):
                if name in sources:
                    later[:, place] = earlier[:, sources.index(name)]
            adapted[layer.name] = result
    return adapted


def _slots(classes: Sequence[str], layer: ClassLayer) -> list[str | None]:
    before, after = ([None] * (layer.background == end) for end in ("first", "last"))
    return [*before, *classes, *after]


def report_new_head(source: str, old: Sequence[str] | None, new: Sequence[str]) -> None:
    known = [name for name in new if name in (old or ())]
    logger.warning(
        "New head: %s was trained on other classes, so its class layers are replaced. %d of the %d "
        "classes are among its own, and keep their weights%s.",
        *(source, len(known), len(new)),
        f": {', '.join(known[:10])}{', ...' * (len(known) > 10)}" if known else "",
    )
