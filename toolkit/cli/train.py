"""`toolkit train`."""

import sys
import traceback

from toolkit.utils import default_argument_parser, signals
from toolkit.utils.errors import describe_failure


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
    # Ranks can be forked from a process that has only imported torch, which saves each the import.
    can_fork = sys.platform == "linux" and "torch" not in sys.modules
    with signals.deferred():
        from toolkit.engine import DefaultTrainer, launch

        launch(
            DefaultTrainer.main,
            args.num_gpus,
            args.num_machines,
            args.machine_rank,
            args.dist_url,
            args=(args,),
            start_method="fork" if can_fork else "spawn",
        )
    return 0
