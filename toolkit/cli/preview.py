"""`toolkit preview`: a picture of one training batch, as the model sees it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit.config import CfgNode
from toolkit.config.components import bind
from toolkit.config.loading import check_early, load_config
from toolkit.utils import ArgumentParser, UserError, number
from toolkit.utils.overwriting import protecting_files

_EXAMPLES = """\
examples:
  %(prog)s --config-file quickstart
  %(prog)s --config-file quickstart -o mixed.png INPUT.AUGMENTATIONS '[cutout, cutmix]'
"""


def main(argv: list[str]) -> None:
    parser = ArgumentParser(
        prog="toolkit preview",
        description="Show one augmented training batch with its targets, as a picture or as text.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    parser.add_config_file()
    add("-o", "--output", default="preview.png", metavar="FILE.png", help="default: preview.png")
    add(
        "--step",
        type=number(int, 0),
        default=0,
        metavar="N",
        help="the training step to show (default: 0)",
    )
    add(
        "--count",
        type=number(int, 1, 1024),
        default=32,
        metavar="N",
        help="images to show (default: 32)",
    )
    parser.add_overwrite()
    args = parser.parse_args(argv)
    if not args.output.lower().endswith(".png"):
        raise UserError(f"--output must be a .png file, not {args.output}.")
    check_early(args.config_file, args.opts)

    from toolkit.utils.pictures import captioned_grid, grid, thumbnail, write_png

    cfg = load_config(args.config_file, args.opts)
    task, batch = _task_and_batch(cfg, args.step)
    sheet: Any
    drawn = task.draw_batch(batch)
    if drawn is not None:
        tiles = list(drawn[: args.count])
        if isinstance(tiles[0], str):
            print(*tiles, sep="\n" + "-" * 40 + "\n")
            return
        sheet = grid(tiles, math.ceil(math.sqrt(len(tiles))), background=255)
    elif (images := task.input_images(batch)) is not None:
        tiles = [thumbnail(image) for image in images[: args.count]]
        captions = _captions(batch, task.info.get("classes"), len(images))[: len(tiles)]
        sheet = captioned_grid(tiles, captions)
    else:
        raise UserError(f"The task {cfg.TASK.NAME} has no input images to show.")
    with protecting_files(args.overwrite, args.output):
        write_png(Path(args.output).expanduser(), sheet)
    print(f"Wrote {len(tiles)} images of step {args.step} to {args.output}")


def _task_and_batch(cfg: CfgNode, step: int) -> tuple[Any, Any]:
    from toolkit.data import BatchPlan
    from toolkit.data.run_data import RunData
    from toolkit.modeling import skip_pretrained_weights
    from toolkit.tasks import TASK_REGISTRY

    bound = bind(TASK_REGISTRY, cfg.TASK, "TASK")
    kind: Any = bound.factory
    dataset = RunData(cfg, kind, kind.build_train_dataset).train
    with skip_pretrained_weights():
        task = bound.build({"cfg": cfg, "info": kind.describe(cfg, dataset)})
    loader = task.build_train_loader(dataset, BatchPlan(cfg.SOLVER.IMS_PER_BATCH, seed=cfg.SEED))
    if step and loader.steps_per_epoch is None:
        raise UserError("--step needs a dataset of known length; a stream shows only step 0.")
    (chunk,) = next(loader.steps(step))
    return task, chunk.batch


def _captions(batch: object, classes: Sequence[str] | None, count: int) -> list[list[str]]:
    """Return each image's class, or the proportions of the classes that were mixed in it."""
    targets: Any = batch[1] if isinstance(batch, tuple | list) and len(batch) == 2 else None
    if classes and getattr(targets, "ndim", 0) == 1:
        return [[classes[label]] for label in targets.tolist()]
    if classes and getattr(targets, "shape", ())[1:] == (len(classes),):
        return [
            [f"{row[k]:.0%} {classes[k]}" for k in (-row).argsort()[:4] if row[k] >= 0.005]
            for row in targets
        ]
    return [[]] * count
