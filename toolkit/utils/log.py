"""The logger of the toolkit and its projects."""

import logging

logger = logging.getLogger("toolkit")
"""During a run, its records from INFO up go to the terminal and to the run's log file."""


def log_caveat(message: str, *args: object) -> None:
    """Log a warning that affects how the results should be read.

    A run shows it once, and repeats it beside the results.

    Args:
        message: The text, which may have `%` fields, as for `logger.warning`.
        *args: The values of the fields.
    """
    logger.warning(message, *args, extra={"caveat": True})
