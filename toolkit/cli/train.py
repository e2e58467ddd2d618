"""`toolkit train`."""

import argparse
import gc
import os
import sys
import traceback
from functools import partial

from toolkit.config.loading import check_early, load_config
from toolkit.utils import default_argument_parser, signals
from toolkit.utils.errors import describe_failure

_LEAST_JOIN_TIMEOUT_S = 30.0  # Ranks import torch at different speeds.


def main(argv: list[str]) -> int:
    args = default_argument_parser(prog="toolkit train").parse_args(argv)
    if args.debug:
        try:
            check_early(args.config_file, args.opts)
            from toolkit.engine import DefaultTrainer

            DefaultTrainer.main(args)
        except Exception as error:
            traceback.print_exc()
            return describe_failure(error)[0]
        return 0
    # Forked ranks need not each import torch. That is safe only while this process has no thread
    # pool and no GPU context.
    can_fork = sys.platform == "linux" and (
        "torch" not in sys.modules or len(os.listdir("/proc/self/task")) == 1
    )
    with signals.deferred():
        check_early(args.config_file, args.opts)
        # Garbage collection would waste time on the many lasting objects of torch's import.
        gc.disable()
        from toolkit.engine import DefaultTrainer, launch

        gc.freeze()
        gc.enable()
        launch(
            DefaultTrainer.main,
            args.num_gpus,
            args.num_machines,
            args.machine_rank,
            args.dist_url,
            args=(args,),
            start_method="fork" if can_fork else "spawn",
            timeout=partial(_join_timeout, args),
        )
    return 0


def _join_timeout(args: argparse.Namespace) -> float:
    """Return how many seconds the ranks wait for each other at the start.

    The config is loaded only now, after the fork, because importing a plugin may start threads.
    """
    return max(load_config(args.config_file, args.opts).DISTRIBUTED.TIMEOUT, _LEAST_JOIN_TIMEOUT_S)
