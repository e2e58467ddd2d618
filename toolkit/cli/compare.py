"""`toolkit compare`."""

import shlex
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from toolkit.utils import ArgumentParser, UserError, credentials, file_io, printable
from toolkit.utils.chart import COLOURS
from toolkit.utils.overwriting import protecting_files

from .study.baseline import set_baseline
from .study.curves import AXES, study_chart
from .study.formats import FORMATS, notes
from .study.report import as_html
from .study.runs import Run, find_runs, read_run
from .study.table import Table, build_table, result_names, select_metrics

_EXAMPLES = """\
examples:
  %(prog)s output/quickstart_sweep --plot curves.png
  %(prog)s output/quickstart_sweep --baseline SOLVER.BASE_LR=0.1 --report study.html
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
    add_list = partial(add, type=_names, action="extend", default=[], metavar="A,B")
    add("folders", nargs="+", metavar="DIR", help="a run's folder, or a folder with runs below it")
    add("--format", choices=FORMATS, type=str.lower, default="text")
    add_list(
        "--metrics", help="as accuracy, DATASET/loss or '*' (default: each dataset's main one)"
    )
    add("--sort", metavar="METRIC", help="order the rows by a metric, best first")
    add("--ascending", action="store_true", default=None, help="with --sort: lowest first")
    add("--descending", action="store_false", dest="ascending", help="with --sort: highest first")
    add("--baseline", action="append", metavar="KEY=VALUE", help="the row to compare others with")
    add("--report", type=Path, metavar="FILE", help="write the study as one HTML page")
    add_list("--ignore", help="keys or sections to ignore when grouping runs")
    add("--each", action="store_true", help="a row for each run, not a mean over seeds and folds")
    add("--plot", type=Path, metavar="FILE", help="draw the learning curves to a PNG, PDF or SVG")
    add_list("--curves", help="the metrics to draw (default: loss and validation)")
    add("--x-axis", choices=AXES, help="default: epoch if all runs count epochs, else step")
    parser.add_overwrite()
    return parser


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    runs = _read(find_runs(args.folders))
    table = build_table(runs, args.metrics, args.ignore, args.each)
    if args.sort and result_names(runs):
        metric = select_metrics([args.sort], result_names(runs))[0]
        if metric not in table.metrics:
            table.metrics.append(metric)
        ascending = table.lower_is_better(metric) if args.ascending is None else args.ascending
        if ascending is None:
            raise UserError(
                f"The runs do not say whether a higher or a lower {metric} is better. Add "
                "--ascending or --descending."
            )
        table.groups = table.ranked(metric, ascending)
    if args.baseline:
        set_baseline(table, args.baseline)
    print(FORMATS[args.format](table), end="", flush=True)
    if args.format not in ("text", "json"):
        _report(notes(table))
    _report([f"{r.folder} failed: {r.status.get('error')}" for r in runs if r.state == "failed"])
    _report(_repeated_seeds(table))
    if args.plot or args.report:
        chart = study_chart(table, args.curves, args.x_axis)
        with protecting_files(args.overwrite):
            if args.report:
                page = as_html(table, chart, shlex.join(["toolkit", "compare", *argv]))
                file_io.write_text(args.report.expanduser(), page)
            if args.plot:
                if chart is None:
                    raise UserError("There is nothing to plot: no run has logged a loss yet.")
                chart.save(args.plot.expanduser())
        if len(table.groups) > len(COLOURS):
            _report([f"The plot has the first {len(COLOURS)} rows. Choose them with --sort."])


def _read(folders: Sequence[Path]) -> list[Run]:
    """Read the runs. A damaged folder gets a warning, so that the other runs are still shown."""
    runs = []
    problems = []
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
        for runs in group.repeats.values()
        if len(runs) > 1
    ]


def _report(lines: Sequence[str]) -> None:
    """Print notes on standard error, so that the table alone can be redirected to a file."""
    for note in lines[:_MAX_NOTES]:
        print("\n".join(map(printable, credentials.hide(note).splitlines())), file=sys.stderr)
    if len(lines) > _MAX_NOTES:
        print(f"... and {len(lines) - _MAX_NOTES} more.", file=sys.stderr)
