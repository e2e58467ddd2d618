import enum
from pathlib import Path
from typing import Annotated, Literal

import pytest

from toolkit.config import Count, NonNegative, Positive, Share, build_component
from toolkit.utils import Registry, UserError

PARTS = Registry("test part")
TOOLS = Registry("test tool")


class Mode(enum.Enum):
    FAST = 1


@TOOLS.register(name="widget")
class Hammer:
    def __init__(self, size: int, heavy: bool = False):
        self.size, self.heavy = size, heavy


@PARTS.register()
def widget(
    size: int,
    rate: "float" = 0.5,
    label: str = "",
    pair: tuple[int, float] = (0, 0),
    widths: list[int] | None = None,
    kind: Literal["a", "b"] | int = "a",
    mode: Mode = Mode.FAST,
    root: Path | None = None,
    tool: Annotated[Hammer, TOOLS] | None = None,
    anything=None,
):
    if size > 100:
        raise ValueError("size must be at most 100")
    return locals()


def build(**arguments):
    return build_component(PARTS, {"NAME": "Widget", "ARGS": arguments}, "PART", size=7, unused=0)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("size", 1e1, 10),
        ("rate", 1, 1.0),
        ("label", 2024, "2024"),
        ("pair", [1, 2], (1, 2.0)),
        ("widths", 4, [4]),
        ("widths", None, None),
        ("kind", "B", "b"),
        ("kind", 3, 3),
        ("mode", "fast", Mode.FAST),
        ("root", "data", Path("data").absolute()),
        ("anything", {"a": [1, "x"]}, {"a": [1, "x"]}),
    ],
)
def test_arguments_follow_the_signature(name, given, expected):
    assert repr(build(**{name.upper(): given})[name]) == repr(expected)


def test_offers_reach_nested_components():
    assert build()["size"] == 7
    assert vars(build(tool="widget")["tool"]) == {"size": 7, "heavy": False}
    assert build(tool={"NAME": "widget", "ARGS": {"heavy": "yes"}})["tool"].heavy is True
    assert build(anything=[{"NAME": "widget", "ARGS": {"size": 1}}])["anything"][0]["size"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rat": 1}, "PART.ARGS: Widget has no argument 'rat'. Did you mean rate"),
        ({"size": 1.5}, "PART.ARGS.size is 1.5; Widget expects a whole number"),
        ({"size": True}, "whole number"),
        ({"size": None}, "whole number"),
        ({"pair": [1]}, "a list of 2 values"),
        ({"widths": ["wide"]}, "whole number"),
        ({"kind": "c"}, "one of a, b"),
        ({"size": 101}, r"PART \(Widget\): size must be at most 100"),
        ({"tool": "widgt"}, "no test tool named 'widgt'. Did you mean widget"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        build(**arguments)


def test_a_missing_argument_is_named():
    with pytest.raises(UserError, match=r"Set PART.ARGS.size"):
        build_component(PARTS, "widget", "PART")


def test_every_way_of_registering_returns_the_object():
    registry = Registry("test thing")
    assert registry.register(widget) is widget
    assert registry.register("other")(Hammer) is Hammer
    assert registry.register(Mode, name="third") is Mode
    assert registry.names() == ["other", "third", "widget"] and "OTHER" in registry


def test_a_clash_names_both_modules():
    with pytest.raises(UserError, match=r"test_components and one in pathlib"):
        PARTS.register(Path, name="WIDGET")


def test_a_family_serves_every_name_with_its_prefix():
    def from_hub(name, /, width: int = 1):
        return name, width

    registry = Registry("family test")
    Registry.instances.remove(registry)
    registry.register_family("hub", from_hub)
    spec = {"NAME": "HUB/Lab/model", "ARGS": {"width": "3"}}
    assert build_component(registry, spec) == ("Lab/model", 3)
    assert "hub/" not in registry and "other/model" not in registry


@PARTS.register()
def limited(
    depth: Count | None = None,
    scale: Positive = 1,
    eta: NonNegative = 1,
    dropout: Share | list[Share] = 0,
):
    return depth, scale, eta, dropout


def test_annotations_limit_numbers():
    edges = {"depth": 1, "scale": 1e-30, "eta": 0, "dropout": [0, 1]}
    assert build_component(PARTS, {"NAME": "limited", "ARGS": edges}) == (1, 1e-30, 0, [0, 1])
    for name, value, expected in [
        ("depth", 0, "a whole number of at least 1"),
        ("scale", 0, "a number above 0"),
        ("eta", -0.1, "a number of at least 0"),
        ("dropout", [0.5, 1.5], "a number from 0 to 1"),
    ]:
        with pytest.raises(UserError, match=f"PART.ARGS.{name} is .*expects .*{expected}"):
            build_component(PARTS, {"NAME": "limited", "ARGS": {name: value}}, "PART")
