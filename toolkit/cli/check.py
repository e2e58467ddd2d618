"""`toolkit check`."""

from toolkit.config.loading import check_early
from toolkit.utils import ArgumentParser


def main(argv: list[str]) -> int:
    parser = ArgumentParser(
        prog="toolkit check",
        description="Test in a temporary folder that a config builds, runs, resumes bit for bit,\n"
        "evaluates the same on two processes, and would run on a GPU. Exits 1 if it does not.",
    )
    parser.add_config_file()
    args = parser.parse_args(argv)
    check_early(args.config_file, args.opts)

    from toolkit.testing.check import run_checks

    broken = False
    for finding in run_checks(args.config_file, args.opts):
        print(finding, flush=True)
        broken |= finding.problem is not None
    return int(broken)
