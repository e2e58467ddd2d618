"""Standard output and error for a process that must keep running after their reader has gone."""

import contextlib
import errno
import os
import select
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO


class _Tolerant:
    """A text stream that drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with self._dropping():
            self.stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        with self._dropping():
            self.stream.flush()

    @contextlib.contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # a closed pipe, or a closed terminal
                discard(self.stream)


def discard(stream: TextIO) -> None:
    """Redirect `stream` to the null device, so that Python's flush at exit does not fail."""
    with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def reader_is_gone(stream: TextIO) -> bool:
    poll = select.poll()
    with contextlib.suppress(OSError):  # the stream may not be a file
        poll.register(stream.fileno(), select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


@contextlib.contextmanager
def tolerant() -> Iterator[None]:
    """Inside the block, keep `print` from raising an error when its output has been closed.

    That happens when a run is stopped: Ctrl-C also ends a `tee`, and a hang-up closes the terminal.
    """
    streams = {name: getattr(sys, name) for name in ("stdout", "stderr")}
    wrappers = {name: _Tolerant(stream) for name, stream in streams.items() if stream is not None}
    for name, wrapper in wrappers.items():
        setattr(sys, name, wrapper)
    try:
        yield
    finally:
        for name, wrapper in wrappers.items():
            with contextlib.suppress(ValueError):  # the block may have closed the stream
                wrapper.flush()
            if getattr(sys, name) is wrapper:
                setattr(sys, name, wrapper.stream)


def printable(text: str) -> str:
    """Return `text` with its line breaks and terminal codes written as escape sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def tell(text: str) -> None:
    """Write a line to standard error, and ignore a failure to write it."""
    stream = _Tolerant(sys.stderr)
    stream.write(text + "\n")
    stream.flush()
