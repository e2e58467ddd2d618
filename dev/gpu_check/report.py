"""The check's report, which is written again after every result."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_LOG_CHARACTERS = 8000


@dataclasses.dataclass
class Outcome:
    """A row of the report.

    `result` is `passed`, `FAILED` or `skipped`, or for a benchmark `measured`, `met` or `missed`.
    `log` is the output that explains a failure, or a benchmark's figures.
    """

    name: str
    result: str
    seconds: float = 0.0
    detail: str = ""
    log: str = ""


class Report:
    """The outcomes by part. It is also the pytest plugin that records the tests."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.parts: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}
        self._current: dict[str, Any] = {}

    @contextlib.contextmanager
    def recording(self, part: str, hardware: str) -> Iterator[None]:
        """Replace the part's earlier outcomes with those that are added inside the block."""
        started = time.monotonic()
        self._current = self.parts[part] = {"hardware": hardware, "finished": False, "outcomes": []}
        self._write()
        yield
        self._current.update(finished=True, seconds=round(time.monotonic() - started))
        self._write()

    def add(self, outcome: Outcome) -> None:
        outcome.seconds, outcome.log = round(outcome.seconds, 1), outcome.log[-_LOG_CHARACTERS:]
        self._current["outcomes"].append(dataclasses.asdict(outcome))
        self._write()

    def _write(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(self.parts, indent=2) + "\n")
        partial.replace(self.path)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            outcome = Outcome(report.nodeid.rpartition("::")[2], report.outcome, report.duration)
            if report.skipped:
                outcome.detail = report.longrepr[2]
            elif report.failed:
                outcome.result, outcome.log = "FAILED", report.longreprtext
                errors = [line[1:].strip() for line in outcome.log.splitlines() if line[:2] == "E "]
                outcome.detail = "".join(errors[:1])[:100]
            self.add(outcome)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.add(Outcome(report.nodeid, "FAILED", 0, "cannot be imported", report.longreprtext))

    def _outcomes(self, parts: Sequence[str]) -> list[dict[str, Any]]:
        return [{"part": part} | row for part in parts for row in self.parts[part]["outcomes"]]

    def has_failed(self, parts: Sequence[str]) -> bool:
        return any(row["result"] == "FAILED" for row in self._outcomes(parts))

    def table(self, parts: Sequence[str]) -> str:
        from tabulate import tabulate

        columns = ["part", "name", "result", "seconds", "detail"]
        return tabulate([[row[name] for name in columns] for row in self._outcomes(parts)], columns)
