"""The size of a model, for a run's log."""

import logging

from toolkit.config import reads
from toolkit.modeling import count_macs
from toolkit.tasks import Task
from toolkit.utils import seeding
from toolkit.utils.tree import to_device

from .log import FILE_ONLY

logger = logging.getLogger(__name__)


def describe_model(task: Task) -> str:
    """Return a line with the model's parameter count, and its MACs if there are example inputs."""
    parameters = list(task.model.parameters())
    total = sum(p.numel() for p in parameters)
    trained = sum(p.numel() for p in parameters if p.requires_grad)
    name = reads.peek(task.cfg.MODEL, "NAME") or type(task.model).__name__
    text = f"Model {name}: {total:,} parameters"
    text += f" ({trained:,} trained)" if trained != total else ""
    with seeding.isolated_rng():
        try:
            if parameters and (inputs := task.example_inputs()) is not None:
                macs = count_macs(task.model, to_device(inputs, parameters[0].device))
                text += f", {macs / 1e6:,.2f} M MACs per sample"
        except Exception as error:  # A failure to count must not end the run.
            logger.info("MACs were not counted: %r", error, extra=FILE_ONLY)
    return text
