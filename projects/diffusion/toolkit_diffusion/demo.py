"""A grid of samples from fixed noise, which shows how a run is progressing."""

import functools
from pathlib import Path
from typing import Any

from toolkit.engine import HookBase
from toolkit.utils import comm

from .pictures import Gallery


class DemoGrid(HookBase):
    """Writes `demo/<step>.png` and the TensorBoard image `demo`, as set by the `DEMO` keys."""

    def before_train(self) -> None:
        trainer = self.trainer
        self._start = trainer.timeline.steps(trainer.cfg.DEMO.START, "DEMO.START")
        self._period = trainer.timeline.period(trainer.cfg.DEMO.PERIOD, "DEMO.PERIOD")

    def after_step(self) -> None:
        if self._period and self.trainer.iter + 1 >= self._start and self.every(self._period):
            self._draw()

    def _draw(self) -> None:
        trainer, demo = self.trainer, self.trainer.cfg.DEMO
        task: Any = trainer.task
        # Class labels can be enumerated, but captions and source images must come from a dataset.
        dataset = (
            task.checked(trainer.train_dataset, "DATASETS.TRAIN")
            if task.reads - {"label"}
            else None
        )
        conditions = functools.partial(task.conditions, dataset=dataset)
        indices, size = comm.shard(demo.COUNT), trainer.plan.test_batch_size
        gallery = Gallery(indices, demo.COUNT)
        with trainer.evaluating():
            for _, drawn in task.samples(indices, demo.SEED, size, conditions):
                gallery.add(drawn)
        path = Path(trainer.output_dir) / "demo" / f"{trainer.iter:07d}.png"
        trainer.log("demo", gallery.save(path, 0 if dataset else len(task.classes)), "image")
