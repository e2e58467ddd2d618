"""A training script for torchrun, whose processes all use GPU 0 and talk over gloo."""

import os

import torch.distributed as dist

from toolkit.engine import DefaultTrainer, default_argument_parser

if __name__ == "__main__":
    os.environ["LOCAL_RANK"] = "0"
    dist.init_process_group("gloo")
    DefaultTrainer.main(default_argument_parser().parse_args())
    dist.destroy_process_group()
