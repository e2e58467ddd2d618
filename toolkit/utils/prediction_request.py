"""What `toolkit predict` asks of a task."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from .csv_text import csv_row
from .errors import UserError
from .file_io import atomic_write
from .output import printable

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")

_MANY_INPUTS = 200
_SECONDS_BETWEEN_REPORTS = 5


@dataclass
class PredictionRequest:
    """The arguments of `toolkit predict`, which a task receives in `write_predictions(request)`.

    Attributes:
        inputs: The arguments after the checkpoint, as they were typed: files, folders or texts.
        output: The value of `--output`. None means readable lines on the terminal, and `-` means
            the file's contents on standard output.
        batch_size: The number of inputs to predict at a time.
        top: How many classes to report for each input, or None if `--top` was not given.
        draw: Whether to write pictures of the predictions too.
        done: How many inputs `batches` has loaded so far.
        failed: How many inputs `batches` could not load.
    """

    inputs: Sequence[str]
    output: str | None = None
    batch_size: int = 32
    top: int | None = None
    draw: bool = False
    done: int = 0
    failed: int = 0

    def refuse_all_but(self, *understood: str) -> None:
        """Refuse the flags `--top` and `--draw` if the task does not support them.

        Args:
            *understood: Which of `"top"` and `"draw"` the task supports.

        Raises:
            UserError: If one of the other flags was given.
        """
        for name in "top", "draw":
            if getattr(self, name) and name not in understood:
                raise UserError(f"--{name} does not apply to this model. Leave it out.")

    def batches(
        self, items: Sequence[Item], load: Callable[[Item], Loaded]
    ) -> Iterator[list[tuple[Item, Loaded]]]:
        """Load the inputs in batches, and report the progress of a long job on standard error.

        If `load` raises a `UserError`, its message is printed and the item is left out. The command
        then ends with exit status 2, after the other predictions have been written.

        Args:
            items: The things to load, such as paths.
            load: A function that loads one item.

        Yields:
            Lists of at most `batch_size` pairs `(item, load(item))`.
        """
        batch = []
        reported = time.monotonic()
        is_long = len(items) >= _MANY_INPUTS
        for count, item in enumerate(items, 1):
            try:
                batch.append((item, load(item)))
                self.done += 1
            except UserError as error:
                print(error, file=sys.stderr)
                self.failed += 1
            is_last = count == len(items)
            if batch and (is_last or len(batch) == self.batch_size):
                yield batch
                is_due = time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS
                if is_due or (is_long and (is_last or self.done == len(batch))):
                    print(f"Predicted {count:,} of {len(items):,}", file=sys.stderr)
                    is_long = True
                    reported = time.monotonic()
                batch = []

    def write_rows(
        self,
        columns: Sequence[str],
        rows: Iterable[Sequence[object]],
        describe: Callable[[Sequence[Any]], str],
    ) -> None:
        """Write predictions as CSV to `output`, or print them as readable lines if that is None.

        Args:
            columns: The names in the CSV header.
            rows: One sequence of values for each prediction.
            describe: A function that turns a row into the line to print.

        Raises:
            UserError: If `output` is neither `-` nor a `.csv` file, or if the file would have no
                rows.
        """
        if self.output is None:
            for line in map(describe, rows):
                print(printable(line))
            return
        # A file's name may hold bytes that are not UTF-8.
        lines = (csv_row(row).encode(errors="backslashreplace") for row in chain([columns], rows))
        if self.output == "-":
            sys.stdout.writelines(line.decode() for line in lines)
            return
        if not self.output.lower().endswith(".csv"):
            raise UserError(f"--output must be a .csv file or -, not {self.output}.")
        with atomic_write(Path(self.output).expanduser()) as file:
            count = sum(1 for _ in map(file.write, lines)) - 1
            if not count:  # Raising here keeps an earlier file from being replaced.
                raise UserError("No input could be read, so nothing was written.")
        print(f"Wrote {count} predictions to {self.output}")
