"""What `toolkit predict` asks of a task."""

import dataclasses
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from .csv_text import csv_row
from .errors import UserError

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")

_MANY_INPUTS = 200
_SECONDS_BETWEEN_REPORTS = 5


@dataclasses.dataclass
class PredictionRequest:
    """The arguments of `toolkit predict`, which a task gets in `write_predictions(request)`.

    Attributes:
        inputs: the arguments after the checkpoint, as typed: files, folders or texts.
        output: what `--output` names. None means the terminal, and `-` standard output.
        top: how many classes to report for each input, if `--top` was given.
        draw: whether to write pictures of the predictions too.
        done, failed: how many inputs `batches` has loaded, and how many it could not.
    """

    inputs: Sequence[str]
    output: str | None = None
    batch_size: int = 32
    top: int | None = None
    draw: bool = False
    done: int = dataclasses.field(default=0, init=False)
    failed: int = dataclasses.field(default=0, init=False)

    def refuse_all_but(self, *understood: str) -> None:
        """Raise a UserError if `top` or `draw` is set and is not among these names."""
        for name in "top", "draw":
            if getattr(self, name) and name not in understood:
                raise UserError(f"--{name} does not apply to this model. Leave it out.")

    def batches(
        self, items: Sequence[Item], load: Callable[[Item], Loaded]
    ) -> Iterator[list[tuple[Item, Loaded]]]:
        """Lists of `(item, load(item))`, with the progress of a long job on standard error.

        If `load` raises a UserError, the message is printed and the item is left out. The command
        then ends with exit status 2, after the other predictions are written.
        """
        loaded, reported = self._load_each(items, load), time.monotonic()
        is_long = len(items) >= _MANY_INPUTS
        while batch := list(itertools.islice(loaded, self.batch_size)):
            yield batch
            is_due = time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS
            count = self.done + self.failed
            if is_due or (is_long and (self.done == len(batch) or count == len(items))):
                print(f"Predicted {count:,} of {len(items):,}", file=sys.stderr)
                is_long, reported = True, time.monotonic()

    def _load_each(
        self, items: Sequence[Item], load: Callable[[Item], Loaded]
    ) -> Iterator[tuple[Item, Loaded]]:
        for item in items:
            try:
                loaded = load(item)
            except UserError as error:
                print(error, file=sys.stderr)
                self.failed += 1
            else:
                self.done += 1
                yield item, loaded

    def write_rows(
        self,
        columns: Sequence[str],
        rows: Iterable[Sequence[Any]],
        describe: Callable[[Sequence[Any]], str],
    ) -> None:
        """Write `rows` as CSV to `output`, or without an `output`, print `describe(row)` for each.

        Raises:
            UserError: if `output` is no `.csv` file, or if there are no rows.
        """
        if self.output is None:
            for line in map(describe, rows):
                print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
            return
        # A file's name may hold bytes that are not UTF-8.
        lines = (
            csv_row(row).encode(errors="backslashreplace")
            for row in itertools.chain([columns], rows)
        )
        if self.output == "-":
            sys.stdout.writelines(line.decode() for line in lines)
            return
        if not self.output.lower().endswith(".csv"):
            raise UserError(f"--output must be a .csv file or -, not {self.output}.")
        from .file_io import atomic_write  # iopath is slow to import, and `--help` must not be

        with atomic_write(Path(self.output).expanduser()) as file:
            count = sum(1 for _ in map(file.write, lines)) - 1
            if not count:  # An earlier file is worth more than an empty one.
                raise UserError("No input could be read, so nothing was written.")
        print(f"Wrote {count} predictions to {self.output}")
