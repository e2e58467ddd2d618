"""Finding the line that a plugin's author should look at, among all those of a stack."""

import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

from toolkit.config.plugins import load_plugin, loaded_plugins

_TESTING = f"{Path(__file__).parent}/"
_TOOLKIT = f"{Path(__file__).parents[1]}/"
_TORCH = f"{Path(torch.__file__).parent}/"
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")


def current_line() -> str:
    return _most_telling(traceback.walk_stack(sys._getframe()))


def line_of(error: BaseException) -> str:
    return _most_telling(reversed(list(traceback.walk_tb(error.__traceback__))))


def _most_telling(innermost_first: Iterable[tuple[FrameType, int]]) -> str:
    """Return a `file:line` in the user's code, or else in a library, or else in torch."""
    places = [(frame.f_code.co_filename, line) for frame, line in innermost_first]
    packages = [getattr(load_plugin(name), "__path__", ()) for name in loaded_plugins()]
    plugins = tuple(f"{folder}/" for folders in packages for folder in folders)

    def remoteness(file: str) -> int:
        if file.startswith((_TESTING, _TORCH, "<")):
            return 2
        if file.startswith(plugins):
            return 0
        if file.startswith((_TOOLKIT, *_INSTALLED)):
            return 1
        return 2 if file.startswith(sysconfig.get_path("stdlib")) else 0

    # Ignore the frames outside the toolkit's outermost frame, which only started the run.
    inside = [i for i, (file, _) in enumerate(places) if file.startswith(_TOOLKIT)]
    if inside and not all(places[i][0].startswith(_TESTING) for i in inside):
        places = places[: inside[-1] + 1]
    file, line = min(places, key=lambda place: remoteness(place[0]))
    return f"{file}:{line}"
