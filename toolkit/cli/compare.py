"""`toolkit compare`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit.utils import ArgumentParser, UserError
from toolkit.utils.output import printable
from toolkit.utils.overwriting import protecting_files

from .study.curves import AXES, MAX_LINES, draw_curves
from .study.formats import FORMATS
from .study.runs import Run, find_runs, read_run
from .study.table import Table, build_table, result_names, select_metrics

_EXAMPLES = """\
examples:
  %(prog)s output/quickstart_sweep --plot curves.png
  %(prog)s output/a output/b --metrics accuracy,loss --sort accuracy --format markdown
"""
_MAX_NOTES = 10


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="toolkit compare",
        description="Tabulate the keys that differ between runs, and their metrics over repeats.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    listed: dict[str, Any] = {"type": _names, "action": "extend", "default": [], "metavar": "A,B"}
    add("folders", nargs="+", metavar="DIR", help="a run's folder, or a folder with runs below it")
    add("--format", choices=FORMATS, type=str.lower, default="text")
    add(
        "--metrics",
        **listed,
        help="as accuracy, DATASET/loss or '*' (default: each dataset's main one)",
    )
    add("--sort", metavar="METRIC", help="order the rows by a metric, highest first")
    add("--ascending", action="store_true", help="with --sort: lowest first")
    add("--ignore", **listed, help="keys or sections to ignore when grouping runs")
    add("--each", action="store_true", help="a row for each run, not a mean over seeds and folds")
    add("--plot", type=Path, metavar="FILE", help="draw the learning curves to a PNG, PDF or SVG")
    add("--curves", **listed, help="the metrics to draw (default: loss and validation)")
    add("--x-axis", choices=AXES, help="default: epoch if all runs count epochs, else step")
    parser.add_overwrite()
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    runs = _read(find_runs(args.folders))
    table = build_table(runs, args.metrics, args.ignore, args.each)
    if args.sort and result_names(runs):
        metric = select_metrics([args.sort], result_names(runs))[0]
        if metric not in table.metrics:
            table.metrics.append(metric)
        table.sort(metric, args.ascending)
    print(FORMATS[args.format](table), end="", flush=True)
    _report([f"{run.folder} failed: {run.error}" for run in runs if run.state == "failed"])
    _report(_repeated_seeds(table))
    if args.plot:
        with protecting_files(args.overwrite):
            draw_curves(table, args.plot.expanduser(), args.curves, args.x_axis)
        if len(table.groups) > MAX_LINES:
            _report([f"The plot has the first {MAX_LINES} rows. Choose them with --sort."])
    return 0


def _read(folders: Sequence[Path]) -> list[Run]:
    """Read the runs. A damaged folder gets a warning, so that the other runs are still shown."""
    runs, problems = [], []
    for folder in folders:
        try:
            runs.append(read_run(folder))
        except UserError as error:
            problems.append(str(error))
    if not runs:
        raise UserError(problems[0])
    _report([f"warning: {problem} That run is left out." for problem in problems])
    return runs


def _repeated_seeds(table: Table) -> list[str]:
    return [
        f"{runs[0].folder} and {runs[1].folder} share a row and the seed {runs[0].config['SEED']}, "
        "so their mean counts as one repeat."
        for group in table.groups
        for runs in group.repeats()
        if len(runs) > 1
    ]


def _report(notes: Sequence[str]) -> None:
    """Print notes on standard error, so that the table alone can be redirected to a file."""
    for note in notes[:_MAX_NOTES]:
        print("\n".join(map(printable, note.splitlines())), file=sys.stderr)
    if len(notes) > _MAX_NOTES:
        print(f"... and {len(notes) - _MAX_NOTES} more.", file=sys.stderr)
