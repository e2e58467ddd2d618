"""Any model, loss and evaluators, over batches of inputs and targets."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from toolkit.config import CfgNode
from toolkit.data import BatchPlan
from toolkit.data.stream import eval_chunks
from toolkit.evaluation import Evaluator
from toolkit.evaluation.evaluator import targets_of
from toolkit.modeling import LOSS_REGISTRY, MODEL_REGISTRY
from toolkit.utils import UserError, comm
from toolkit.utils.tree import map_tensors

from .task import TASK_REGISTRY, Loss, Phase, Task


@TASK_REGISTRY.register(name="supervised")
class SupervisedTask(Task):
    """Trains `LOSS(MODEL(inputs), targets)`, for inputs and targets of any shape or nesting.

    A batch is `(inputs, targets)`, or a mapping with the key `targets`. Of a mapping, the model
    gets `inputs` if there is such a key, and otherwise all the other entries as keyword arguments.

    Attributes:
        outputs: the model's detached outputs for the latest chunk, for hooks.
    """

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        self.model = self.build(MODEL_REGISTRY, cfg.MODEL)
        self.criterion = self.build(LOSS_REGISTRY, cfg.LOSS)
        self.outputs: Any = None
        self.eval_batch_size = 0  # a nested batch does not show it

    def phases(self) -> list[Phase]:
        counts = hasattr(self.criterion, "count")
        return [Phase("train", self.loss, count=self.count_targets if counts else None)]

    def loss(self, batch: Any) -> Loss:
        outputs = self.inference(batch)
        self.outputs = map_tensors(torch.Tensor.detach, outputs)
        loss: Loss = self.criterion(outputs, targets_of(batch))
        return loss

    def count_targets(self, batch: Any) -> torch.Tensor | float:
        count: torch.Tensor | float = self.criterion.count(targets_of(batch))
        return count

    def build_eval_loader(self, dataset: Any, plan: BatchPlan) -> Iterable[Any]:
        for batch, self.eval_batch_size in eval_chunks(dataset, plan):
            yield batch

    def inference(self, batch: Any) -> Any:
        if isinstance(batch, Mapping) and "targets" in batch:
            if "inputs" in batch:
                return self.model(batch["inputs"])
            return self.model(**{name: value for name, value in batch.items() if name != "targets"})
        if isinstance(batch, list | tuple) and len(batch) == 2:
            return self.model(batch[0])
        found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else type(batch).__name__
        raise UserError(
            "The supervised task needs batches that are (inputs, targets), or a dict with the key "
            f"'targets', but got {found}. Change the dataset's items, or give it a collate method."
        )

    def build_evaluators(self, name: str, dataset: Any, output_dir: Path | None) -> list[Any]:
        """The configured evaluators, then the mean loss, which never hides one of their metrics."""
        evaluators = super().build_evaluators(name, dataset, output_dir)
        return [*evaluators, _MeanLoss(self)]


class _MeanLoss(Evaluator):
    def __init__(self, task: SupervisedTask) -> None:
        self.task = task

    def reset(self) -> None:
        self.sums = torch.zeros(3, dtype=torch.float64)  # loss, its count, samples

    def process(self, inputs: Any, outputs: Any) -> None:
        task, targets = self.task, targets_of(inputs)
        samples = task.eval_batch_size or len(targets)  # a subclass may load its own batches
        count = float(task.count_targets(inputs)) if hasattr(task.criterion, "count") else samples
        loss = task.criterion(outputs, targets)
        mean = float(sum(loss.values()) if isinstance(loss, Mapping) else loss) if count else 0.0
        self.sums += self.sums.new_tensor([mean * count, count, samples])

    def evaluate(self) -> dict[str, float]:
        loss, count, samples = comm.all_reduce_sum(self.sums).tolist()
        return {"loss": loss / count if count else 0.0, "num_samples": int(samples)}
