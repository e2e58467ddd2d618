"""`--report`: a study as one HTML page, which has no script and loads nothing."""

import html
import shlex
from collections.abc import Iterable

from toolkit.utils import credentials, file_io, printable
from toolkit.utils.chart import Chart

from .formats import notes, render, tables
from .names import show
from .runs import recorded_commands
from .table import Table

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Study</title>
<style>
body { font: 15px/1.5 sans-serif; color: #222; max-width: 75em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { padding: 0.25em 0.8em; text-align: left; border-bottom: 1px solid #ddd }
th { border-color: #222 }
pre { background: #f5f5f5; padding: 1em; white-space: pre-wrap }
p, pre { overflow-wrap: anywhere }
svg { max-width: 100%; height: auto }
</style>
<h1>Study</h1>"""


def as_html(table: Table, chart: Chart | None, command: str) -> str:
    """Return the page. `command` is the one that writes it."""
    parts = [_HEAD]
    for title, rows in zip(["Results", "Differences"], tables(table), strict=False):
        parts += [f"<h2>{title}</h2>", render(rows, "html")]
    parts += [_block([note], "p") for note in notes(table)]
    if chart:
        parts += ["<h2>Curves</h2>", chart.svg()]
    varied = [["key", "values"]]
    for key in table.keys:
        values = dict.fromkeys(show(group.config[key]) or "(not set)" for group in table.groups)
        varied.append([key, "; ".join(values)])
    parts += ["<h2>What differs between the configs</h2>", render(varied, "html")]
    path = table.groups[0].runs[0].folder / "config_min.yaml"
    if path.exists():
        parts += ["<h2>The first run's config</h2>", _block(file_io.read_text(path).splitlines())]
    commands = []
    for run in table.runs:
        folder = shlex.quote(str(run.folder))
        again = f"toolkit train --config-file {folder}/config.yaml OUTPUT_DIR {folder}_again"
        commands += recorded_commands(run.folder.parent) or [again]
    parts += ["<h2>Commands that repeat it</h2>", _block(dict.fromkeys([*commands, command]))]
    return "\n".join(parts)


def _block(lines: Iterable[str], tag: str = "pre") -> str:
    text = "\n".join(printable(credentials.hide(line)) for line in lines)
    return f"<{tag}>{html.escape(text)}</{tag}>"
