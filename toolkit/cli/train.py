"""`toolkit train`."""

import argparse
import contextlib
import functools
import gc
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from toolkit.utils import default_argument_parser, signals
from toolkit.utils.errors import describe_failure

_LEAST_PATIENCE_S = 30.0  # ranks import torch at different speeds


def main(argv: list[str]) -> int:
    args = default_argument_parser(prog="toolkit train").parse_args(argv)
    if args.debug:
        from toolkit.engine import DefaultTrainer

        try:
            DefaultTrainer.main(args)
        except Exception as error:
            traceback.print_exc()
            return describe_failure(error)[0]
        return 0
    can_fork = _can_fork()
    with signals.deferred():
        _check_config_files(args)
        with _collector_paused():
            from toolkit.engine import DefaultTrainer, launch

        launch(
            DefaultTrainer.main,
            args.num_gpus,
            args.num_machines,
            args.machine_rank,
            args.dist_url,
            args=(args,),
            start_method="fork" if can_fork else "spawn",
            timeout=functools.partial(_patience, args),
        )
    return 0


def _check_config_files(args: argparse.Namespace) -> None:
    """A file that is malformed or past a limit is refused before the seconds that torch takes."""
    from toolkit.config.merging import check_files

    if args.config_file and (path := Path(args.config_file)).is_file():
        check_files(path)


def _patience(args: argparse.Namespace) -> float:
    """The config is read this late because its plugins may compute, which must follow the fork."""
    from toolkit.config import load_config

    timeout: float = load_config(args.config_file, args.opts).DISTRIBUTED.TIMEOUT
    return max(timeout, _LEAST_PATIENCE_S)


def _can_fork() -> bool:
    """Forked ranks need not import torch again, but no thread pool or GPU context may exist yet."""
    if sys.platform != "linux":
        return False
    return "torch" not in sys.modules or len(os.listdir("/proc/self/task")) == 1


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Importing torch makes many lasting objects, which the collector would walk in vain."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
