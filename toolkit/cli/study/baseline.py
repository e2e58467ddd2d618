"""`--baseline`: finding that row, and pairing the other rows' runs with its own."""

import re
from collections.abc import Sequence

from toolkit.config.keys import untyped
from toolkit.config.overrides import parse_value
from toolkit.utils import UserError, did_you_mean, find_key

from .names import short_keys, show
from .table import Group, Table
from .verdicts import judge


def set_baseline(table: Table, conditions: Sequence[str]) -> None:
    """Choose the row that meets all `KEY=VALUE` conditions, and judge the others against it."""
    baseline = table.baseline = _find_row(table, re.split(r",(?=[\w.]+=)", ",".join(conditions)))
    if not baseline.seeds:
        raise UserError(f"The baseline, {baseline.label}, has no finished run yet.")
    compared = [
        (group, metric)
        for metric in table.metrics
        for group in table.groups
        if group is not baseline and group.numbers(metric) and baseline.numbers(metric)
    ]
    directions = {metric: table.lower_is_better(metric) for metric in table.metrics}
    for group, metric in compared:
        own = group.numbers(metric)
        base = baseline.numbers(metric)
        shared = own.keys() & base.keys()
        differences = [own[repeat] - base[repeat] for repeat in shared]
        seeds = len({seed for seed, _ in shared})
        # A metric counts samples if all its values are multiples of one sample's share.
        size = max(baseline.numbers(f"{metric.rpartition('/')[0]}/num_samples").values(), default=0)
        counts = size and all((value * size + 1e-6) % 1 < 2e-6 for value in differences)
        group.differences[metric] = judge(
            differences, len(compared), directions[metric], seeds, 1 / size if counts else 0
        )


def _find_row(table: Table, conditions: Sequence[str]) -> Group:
    keys = {}
    for key, title in short_keys(table.keys).items():
        keys[key] = keys[key.removesuffix(".NAME")] = keys[title] = key
    rows = table.groups
    for condition in conditions:
        written, equals, text = condition.partition("=")
        name = find_key(keys, written)
        if not (equals and name):
            hint = did_you_mean(written, table.keys, 30)
            raise UserError(f"--baseline takes KEY=VALUE, for a key in which rows differ. {hint}")
        wanted = text.lower(), show(untyped(parse_value(text, written))).lower()
        known = dict.fromkeys(show(row.config[keys[name]]) for row in rows)
        rows = [row for row in rows if show(row.config[keys[name]]).lower() in wanted]
        if not rows:
            raise UserError(f"--baseline: no row has {condition}. They have {', '.join(known)}.")
    if len(rows) > 1:
        raise UserError(
            f"--baseline fits {len(rows)} rows, such as {rows[0].label} and {rows[1].label}. Give "
            "it again for the other keys."
        )
    return rows[0]
