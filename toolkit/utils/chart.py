"""Line charts, as pictures or as SVG.

Every run draws one, so they need only Pillow: importing matplotlib takes longer than a short run.
"""

import html
import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import cycle
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from .aliases import StrPath
from .errors import UserError
from .file_io import atomic_write
from .output import printable

COLOURS = """
    #1f77b4 #ff7f0e #2ca02c #d62728 #9467bd #8c564b #e377c2 #7f7f7f #bcbd22 #17becf
    #aec7e8 #ffbb78 #98df8a #ff9896 #c5b0d5 #c49c94 #f7b6d2 #c7c7c7 #dbdb8d #9edae5
""".split()  # noqa: SIM905

Curve = Mapping[float, float]
"""A value for each position on the horizontal axis."""

Lines = Mapping[str, Sequence[Curve]]
"""By its label, the repeats that each line averages."""

_WIDTH, _HEIGHT, _COLUMNS = 480, 320, 3
_LINE = 18
_SCALE = 2  # Pillow does not smooth lines, so the picture has twice the resolution.
_SVG_ANCHORS = {"l": "start", "m": "middle", "r": "end"}


class Chart:
    """Panels of lines with one legend. A line is a mean, in a band of one standard deviation.

    Args:
        panels: the lines of each panel, by its title.
        axis: the name of the horizontal axis.
    """

    def __init__(self, panels: Mapping[str, Lines], axis: str) -> None:
        # A shape is its points, its colour and its line's width. With a width of 0, it is filled.
        self._shapes: list[tuple[list[tuple[float, float]], str, int]] = []
        self._texts: list[tuple[float, float, str, str]] = []
        labels = dict.fromkeys(label for lines in panels.values() for label in lines)
        self._colours = dict(zip(labels, cycle(COLOURS), strict=False))
        for index, (title, lines) in enumerate(panels.items()):
            row, column = divmod(index, _COLUMNS)
            self._panel(column * _WIDTH + 70, row * _HEIGHT + 30, title, axis, lines)
        self.width = _WIDTH * min(len(panels), _COLUMNS)
        x, y = 20, _HEIGHT * math.ceil(len(panels) / _COLUMNS)
        for label, colour in self._colours.items():
            length = round(font().getlength(printable(label))) + 45
            if x > 20 and x + length > self.width:
                x, y = 20, y + _LINE
            self._shapes.append(([(x, y), (x + 20, y)], colour, 3))
            self._texts.append((x + 25, y, label, "l"))
            x += length
            self.width = max(self.width, x)
        self.height = y + _LINE

    def _panel(self, left: int, top: int, title: str, axis: str, lines: Lines) -> None:
        right = left + _WIDTH - 90
        bottom = top + _HEIGHT - 85
        middle = (left + right) / 2
        self._texts += [(middle, top - 15, title, "m"), (middle, bottom + 30, axis, "m")]
        means = {label: mean_curve(curves) for label, curves in lines.items()}
        points = [point for curve in means.values() for point in curve]
        if not points:
            return
        xs, ys, _ = zip(*points, strict=True)
        least, most = min(ys), max(ys)
        # Without a logarithmic scale, one diverged run would flatten the other curves.
        is_logarithmic = "loss" in title and 0 < 20 * least < most
        scale = math.log10 if is_logarithmic else float
        across = _ticks(0, max(xs))
        up = _ticks(scale(least), scale(most))

        def place(x: float, y: float) -> tuple[float, float]:
            share = min((y - up[0]) / (up[-1] - up[0]), 1)
            return left + (right - left) * x / across[-1], bottom - (bottom - top) * share

        for tick in across:
            x, _ = place(tick, 0)
            self._shapes.append(([(x, top), (x, bottom)], "#e4e4e4", 1))
            self._texts.append((x, bottom + 12, f"{tick:g}", "m"))
        for tick in up:
            _, y = place(0, tick)
            self._shapes.append(([(left, y), (right, y)], "#e4e4e4", 1))
            text = f"{10**tick:.3g}" if is_logarithmic else f"{tick:g}"
            self._texts.append((left - 6, y, text, "r"))
        for label, curve in means.items():
            colour = self._colours[label]
            lower, line, upper = (
                [place(x, scale(max(y + side * deviation, least))) for x, y, deviation in curve]
                for side in (-1, 0, 1)
            )
            if len(line) == 1:  # A single point is shown as a dash.
                line = [(x + shift, y) for x, y in line for shift in (-4, 4)]
            if upper != lower:
                self._shapes.append((upper + lower[::-1], f"{colour}26", 0))
            self._shapes.append((line, colour, 2))

    def picture(self) -> Image.Image:
        picture = Image.new("RGB", (self.width * _SCALE, self.height * _SCALE), "white")
        draw = ImageDraw.Draw(picture, "RGBA")
        for points, colour, width in self._shapes:
            paint = draw.line if width else draw.polygon
            paint([(x * _SCALE, y * _SCALE) for x, y in points], colour, width=width * _SCALE)
        for x, y, text, anchor in self._texts:
            place = x * _SCALE, y * _SCALE
            draw.text(place, printable(text), "black", font(12 * _SCALE), f"{anchor}m")
        return picture

    def svg(self) -> str:
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {self.width} {self.height}" '
            f'width="{self.width}" font-family="sans-serif" font-size="12">'
        ]
        for points, colour, width in self._shapes:
            listed = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
            style = f'fill="{"none" if width else colour}" stroke="{colour}" stroke-width="{width}"'
            parts.append(f'<polyline points="{listed}" {style}/>')
        for x, y, text, anchor in self._texts:
            place = f'x="{x:.1f}" y="{y + 4:.1f}" text-anchor="{_SVG_ANCHORS[anchor]}"'
            parts.append(f"<text {place}>{html.escape(printable(text))}</text>")
        return "\n".join(parts) + "\n</svg>\n"

    def save(self, path: StrPath) -> None:
        """Write the chart in the format that the file's suffix names."""
        kind = Path(path).suffix.lower()
        if kind not in (".png", ".pdf", ".svg"):
            raise UserError(f"Cannot draw to {path}: its name must end in .png, .pdf or .svg.")
        with atomic_write(path) as file:
            if kind == ".svg":
                file.write(self.svg().encode())
            else:
                self.picture().save(file, kind[1:], compress_level=1, resolution=200, quality=95)


def mean_curve(curves: Sequence[Curve]) -> list[tuple[float, float, float]]:
    """Return (position, mean, deviation) over the curves that have a value at each position.

    A position is left out if one of its values is not finite.
    """
    points = []
    for x in sorted(set().union(*curves)):
        values = [curve[x] for curve in curves if x in curve]
        if all(map(math.isfinite, values)):
            mean = statistics.fmean(values)
            distance = math.dist(values, [mean] * len(values))
            points.append((x, mean, distance / math.sqrt(max(len(values) - 1, 1))))
    return points


def _ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers, evenly spaced, whose range includes `low` and `high`."""
    rough = max(high - low, abs(high) * 1e-4) / 7 or 1
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / step)
    return [step * number for number in range(first, max(math.ceil(high / step), first + 1) + 1)]


@cache
def font(size: int = 12) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in "DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf":  # These have more alphabets.
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
