"""Time the exact search on random entries, and measure the extra memory that the search needs."""

import resource
import sys
import time

import torch
import torch.nn.functional as F

from toolkit.utils import ArgumentParser, UserError, exit_status
from toolkit_knn.search import search

_MAX_BYTES = 64 * 2**30


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m dev.benchmarks.knn_search", description=__doc__)
    for flag, default in ("entries", 100_000), ("queries", 1024), ("dimensions", 512), ("k", 20):
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args(argv)
    if min(args.entries, args.queries, args.dimensions, args.k) < 1:
        raise UserError("--entries, --queries, --dimensions and --k must each be at least 1.")
    if 4 * (args.entries + args.queries) * args.dimensions > _MAX_BYTES:
        raise UserError(f"The vectors would take over {_MAX_BYTES >> 30} GiB. Ask for fewer.")
    queries, entries = (_unit_rows(n, args.dimensions) for n in (args.queries, args.entries))
    memory, started = _peak_mib(), time.process_time()
    search(queries, entries, args.k)
    seconds, added = time.process_time() - started, _peak_mib() - memory
    bank = f"{args.entries:,} entries ({entries.nbytes / 2**20:,.0f} MiB)"
    print(f"{args.queries:,} queries in {bank}: {seconds:.1f} CPU seconds, {added:.0f} MiB more")


def _unit_rows(count: int, dimensions: int) -> torch.Tensor:
    rows = torch.randn(count, dimensions)
    # Normalise in place. A copy would raise the peak memory above what the search needs, and hide
    # it.
    return F.normalize(rows, out=rows)


def _peak_mib() -> float:
    unit = 1 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


if __name__ == "__main__":
    sys.exit(exit_status(main))
