#!/usr/bin/env python
"""The training of `train_net.py` as a bare loop over the toolkit's public parts. Copy and edit it.

This script takes the same arguments and reaches the same weights, but it runs no hooks. It
therefore keeps no moving average, does not validate, and saves only at the end, so a stopped run
starts again from step 0.
"""

import argparse
from pathlib import Path

from toolkit import engine
from toolkit.config import CfgNode, load_config
from toolkit.data import holds_out
from toolkit.utils import UserError, comm, seeding


def train(cfg: CfgNode) -> None:
    runtime = engine.Runtime.from_config(cfg)
    with runtime.applied():
        task, dataset = engine.build_task_and_data(cfg, defer=True)
        if (cfg.HOOKS or task.hooks() or cfg.EMA.ENABLED) and comm.is_main_process():
            print("warning: this config has hooks or EMA, which a plain loop leaves out.")
        placement = engine.place_task(task, runtime)
        loader = task.build_train_loader(dataset, runtime.plan)
        timeline = engine.build_timeline(cfg, loader)
        optimization = engine.Optimization(placement, timeline)
        log_period = timeline.period(cfg.LOG_PERIOD) or timeline.max_iter
        steps = loader.steps(0)
        task.train()
        for step in range(timeline.max_iter):
            epoch, step_in_epoch = divmod(step, timeline.steps_per_epoch or timeline.max_iter)
            if step_in_epoch == 0:
                seeding.seed_all(seeding.derive_seed(cfg.SEED, "epoch", epoch, comm.get_rank()))
            chunks = next(steps)
            optimization.prepare(step, chunks)  # sets the learning rates
            optimization.update(chunks)  # forward, backward and the optimizer's step, in each phase
            if (step + 1) % log_period == 0 or step + 1 == timeline.max_iter:
                means = optimization.read_means()  # raises if a loss was not finite
                if comm.is_main_process():
                    print(f"step {step + 1}/{timeline.max_iter}  loss {means.get('loss', 0):.4f}")
        engine.save_task(task, Path(cfg.OUTPUT_DIR, "model_final.pth"))


def main(args: argparse.Namespace) -> None:
    cfg = engine.settle_config(load_config(args.config_file, args.opts))
    engine.default_setup(cfg, args)
    if args.resume_from or args.debug:
        raise UserError("--resume-from and --debug need the trainer. Use tools/train_net.py.")
    saved = comm.broadcast([path.name for path in Path(cfg.OUTPUT_DIR).glob("model_*.pth")])
    if args.resume and saved == ["model_final.pth"]:
        print(f"The run in {cfg.OUTPUT_DIR} is already finished, so it is only evaluated.")
    elif not args.eval_only:
        if saved:
            raise UserError(f"{cfg.OUTPUT_DIR} already holds a run. Set another OUTPUT_DIR.")
        train(cfg)
    if args.eval_only or cfg.DATASETS.TEST or cfg.DATASETS.VAL or holds_out(cfg):
        engine.evaluate_weights(cfg)


if __name__ == "__main__":
    args = engine.default_argument_parser().parse_args()
    engine.launch(main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (args,))
