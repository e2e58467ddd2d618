"""Rebuilding a task from a checkpoint alone."""

from collections.abc import Sequence

from toolkit.checkpoint.files import Checkpoint, is_toolkit_checkpoint, open_checkpoint
from toolkit.checkpoint.lazy import read_all
from toolkit.config.loading import config_from_saved
from toolkit.config.plugins import installed_plugins
from toolkit.runs import weights_path
from toolkit.tasks import Task
from toolkit.utils import StrPath, UserError, seeding
from toolkit.utils.device import select
from toolkit.utils.registry import UnknownNameError

from ..build import GIVEN, TaskSource, build_task


def load_task(
    checkpoint: StrPath, plugins: Sequence[str] = (), overrides: Sequence[object] = ()
) -> Task:
    """Rebuild the task in a checkpoint, ready for inference.

    Neither the config file nor the data is needed. By default the device is chosen anew, and the
    averaged weights are loaded if the checkpoint has them.

    Args:
        checkpoint: the path or URL of a checkpoint that a run or `save_task` wrote, or a run's
            folder, which stands for the weights that the run reported.
        plugins: the files or modules that define the task's components. A checkpoint lists its
            plugins, but only the installed ones are imported unasked, so that a checkpoint cannot
            choose which code runs.
        overrides: changes to the stored config, as a flat list of keys and values, such as
            `["MODEL.DEVICE", "cpu"]` or `["MODEL.WEIGHTS_KIND", "raw"]`.

    Returns:
        The task, on its device and in eval mode. Its main module is `task.model`.

    Raises:
        UserError: if the file is missing or damaged, holds only weights, was written by `fit`,
            leaves out frozen weights, or needs a plugin that was not given.
    """
    source = weights_path(checkpoint)
    # The optimizers' state is most of a checkpoint, and is left on disk.
    state = read_all(open_checkpoint(source) | {"trainer": None, "training_only": None})
    if not is_toolkit_checkpoint(state):
        raise UserError(f"{source} holds only weights. Give a checkpoint that a run wrote.")
    if GIVEN in state["info"]:
        raise UserError(
            f"{source} was written by fit(), so no config can rebuild its model. Build the model, "
            "and call toolkit.checkpoint.load_weights(model, path)."
        )
    cfg = config_from_saved(state["config"], plugins)
    cfg.merge_from_list(["MODEL.DEVICE", "auto", "MODEL.WEIGHTS_KIND", "auto", *overrides])
    cfg.freeze()
    try:
        with seeding.isolated_rng():
            task = build_task(
                cfg, state["info"], "inference", TaskSource(), Checkpoint(source, state)
            )
    except (UserError, AttributeError) as error:
        unknown = isinstance(error, AttributeError) or isinstance(error.__cause__, UnknownNameError)
        absent = [name for name in state["config"]["PLUGINS"] if name not in installed_plugins()]
        if not (unknown and len(absent) > len(plugins)):
            raise
        flags = " ".join(f"--plugin {name}" for name in absent)
        raise UserError(
            f"{source} needs code from plugins, which a checkpoint may not import by itself "
            f"({error.__cause__ or error}). If you trust them, add: {flags}"
        ) from error
    return task.to(select(cfg.MODEL.DEVICE)).eval()
