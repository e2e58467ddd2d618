"""Loading a trained classifier to teach another."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from toolkit.data import ImageSpec
from toolkit.data.images import ops
from toolkit.tasks import ImageTask, Task
from toolkit.utils import StrPath, UserError

from .loading import load_task


def load_teacher(checkpoint: StrPath, student: Task, plugins: Sequence[str] = ()) -> nn.Module:
    """Load a classifier as a frozen module that takes the student's inputs and has its classes.

    Call this in the student's `build_training_modules`. The module converts the student's
    normalised images to the size, the channels and the normalisation that the teacher was trained
    with. It returns the teacher's logits (N, K) for the student's K classes, in the student's
    order.

    Args:
        checkpoint: the teacher's checkpoint or run folder, as for `load_task`.
        student: the task that learns from it.
        plugins: the files or modules that define the teacher's components, as for `load_task`.

    Raises:
        UserError: if `load_task` refuses the checkpoint, the teacher lacks one of the student's
            classes, or the two read other bands or ranges of values from an image file.
    """
    teacher = load_task(checkpoint, plugins, ["MODEL.DEVICE", "cpu"])
    known, wanted = (list(task.info.get("classes") or ()) for task in (teacher, student))
    for name in wanted:
        if name not in known:
            raise UserError(
                f"The teacher in {checkpoint} does not know the class {name!r}. Train it on all of "
                "the student's classes."
            )
    specs = None
    if isinstance(teacher, ImageTask) and isinstance(student, ImageTask):
        ours, theirs = specs = student.spec, teacher.spec
        if (ours.bands, ours.value_range) != (theirs.bands, theirs.value_range):
            raise UserError(
                f"The teacher in {checkpoint} reads other bands or another range of values than "
                "the student. Set INPUT.BANDS and INPUT.RANGE as in the teacher's run."
            )
    columns = list(map(known.index, wanted))
    return Teacher(teacher.model, specs, columns).requires_grad_(False).eval()


class Teacher(nn.Module):
    """A model between the student's preprocessing and its own, which are `specs` in this order."""

    columns: Tensor

    def __init__(
        self, model: nn.Module, specs: tuple[ImageSpec, ImageSpec] | None, columns: list[int]
    ) -> None:
        super().__init__()
        self.model = model
        self.specs = specs
        self.register_buffer("columns", torch.tensor(columns, dtype=torch.long), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.specs:
            student, teacher = self.specs
            mean, std = inputs.new_tensor([student.mean, student.std])[:, :, None, None]
            pixels = ops.resize(inputs * std + mean, teacher.image_size, teacher.interpolation)
            inputs = teacher.normalize(ops.to_channels(pixels, teacher.in_channels)).contiguous()
        logits: Tensor = self.model(inputs)
        return logits[:, self.columns] if len(self.columns) else logits
