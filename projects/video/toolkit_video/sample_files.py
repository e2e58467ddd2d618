"""What `toolkit sample` writes: clips, side by side in one file."""

from typing import Any

import torch

from toolkit.utils import SampleRequest, UserError, comm, device, require, seeding

from .batches import read_prompts
from .diffusion import Diffusion
from .media import FORMATS, tile, write_clip


def write_samples(task: Any, request: SampleRequest) -> None:
    """Write clips from `task`, a `VideoTask`. Flags that are not given follow its config."""
    shaping = ("count", "size", "frames", "fps")
    solving = ("steps", "guidance", "hint_guidance", "negative_prompt")
    request.refuse_all_but("prompts", "images", "mask", "scheduler", *shaping, *solving)
    if request.images and request.hint_guidance is not None:
        raise UserError("--hint-guidance is for a generated hint. Leave it or --hint out.")
    if comm.get_world_size() > 1:
        raise UserError("Clips are drawn in one process. Leave --num-gpus out.")
    is_folder = request.output.is_dir() or not request.output.suffix
    path = request.output / "clips.gif" if is_folder else request.output
    if path.suffix.lower().removeprefix(".") not in FORMATS:
        raise UserError(f"--output is {path}. Give a folder, or a file that ends in .gif or .mp4.")
    if path.suffix.lower() == ".mp4":
        require("av", extra="video")
    video, amp = task.cfg.VIDEO, task.cfg.SOLVER.AMP
    size = request.size or tuple(task.info["image_size"])
    shape = (request.frames or video.FRAMES, video.HINT_SPACING, size)
    prompts = read_prompts(
        request.prompts or [""], request.images, *shape, task.codec, request.mask
    )
    chosen = {name: value for name in solving if (value := vars(request)[name]) is not None}
    if request.scheduler:
        chosen["diffusion"] = Diffusion(task.base, task.solver(request.scheduler, "--scheduler"))
    animator = task.animator(**chosen)
    place = task.codec.device
    half = amp.ENABLED and place != torch.device("cpu")
    if not half:
        task.float()  # frozen weights may be stored in a half type
    dtype = torch.float16 if half and amp.DTYPE == "float16" else device.half_dtype(place)
    with torch.no_grad(), torch.autocast(place.type, dtype, enabled=half):
        clips = [
            animator.follow(prompts[index % len(prompts)], seeding.derive_seed(request.seed, index))
            for index in range(request.count or len(prompts))
        ]
    write_clip(path, tile(torch.stack(clips), columns=8), request.fps or video.SAMPLE.FPS)
    print(f"Wrote {path}")
