"""A training script whose one process is a job with a process group, so one GPU can run NCCL.

It places the task as a job of several ranks would: under DDP, or with DISTRIBUTED.FSDP in shards.
"""

import sys
import tempfile
from unittest import mock

import torch.distributed as dist

from toolkit.engine import DefaultTrainer, build, default_argument_parser
from toolkit.engine.parallel import placement, sharded
from toolkit.launch.environment import RankInfo
from toolkit.launch.rendezvous import join
from toolkit.utils import exit_status

if __name__ == "__main__":
    args = default_argument_parser().parse_args()
    kind = sharded.Sharded if "DISTRIBUTED.FSDP" in args.opts else placement.Replicated
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(build, "Placement", kind):
        join(RankInfo(0, 1, 0, 1, f"file://{folder}/store"))
        print("backends:", dist.get_backend_config())
        status = exit_status(DefaultTrainer.main, args)
        dist.destroy_process_group()
    sys.exit(status)
