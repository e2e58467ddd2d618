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
_TORCH = f"{Path(torch.__file__).parent}/"
_PATHS = sysconfig.get_paths()
_LIBRARIES = f"{Path(__file__).parents[1]}/", _PATHS["purelib"], _PATHS["platlib"]


def current_line() -> str:
    return _most_telling(traceback.walk_stack(sys._getframe()))


def line_of(error: BaseException) -> str:
    return _most_telling(reversed(list(traceback.walk_tb(error.__traceback__))))


def _most_telling(innermost_first: Iterable[tuple[FrameType, int]]) -> str:
    """Return a `file:line` in the user's code, or else in a library, or else in torch."""
    packages = [getattr(load_plugin(name), "__path__", ()) for name in loaded_plugins()]
    plugins = tuple(f"{folder}/" for folders in packages for folder in folders)

    def remoteness(place: tuple[FrameType, int]) -> int:
        file = place[0].f_code.co_filename
        if file.startswith((_TESTING, _TORCH, "<")):
            return 2
        if file.startswith(_LIBRARIES):
            return 0 if file.startswith(plugins) else 1
        return 2 if file.startswith(_PATHS["stdlib"]) else 0

    frame, line = min(innermost_first, key=remoteness)
    return f"{frame.f_code.co_filename}:{line}"
