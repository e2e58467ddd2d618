"""`toolkit predict`: the names of the PNG files that the masks are written to."""

import os
from pathlib import Path

from toolkit.data import named_images
from toolkit.utils import PredictionRequest, UserError, file_io


def plan_files(request: PredictionRequest) -> list[tuple[str, list[Path]]]:
    """List each image with the file for its mask and, with `draw`, that for its overlay.

    Raises:
        UserError: if two results would share a file, or if one would replace a file that this
            command did not write.
    """
    output = Path(request.output or "-").expanduser()
    is_file = output.is_file() or output.suffix.lower() in (".csv", ".json", ".png")
    if str(output) == "-" or is_file:
        raise UserError("Masks are written as PNG files. Give a folder for them: --output masks/")
    folders = [output, output / "overlays"] if request.draw else [output]
    # An image that is named twice is predicted once.
    named = {(os.path.realpath(path), name): path for path, name in named_images(request.inputs)}
    jobs = []
    sources: dict[str, str] = {}
    for (_, name), source in named.items():
        files = [(folder / name).with_suffix(".png") for folder in folders]
        jobs.append((source, files))
        for file in files:
            file_io.check_writable(file)
            # Some file systems ignore letter case.
            other = sources.setdefault(str(file).casefold(), source)
            if other != source:
                raise UserError(
                    f"{other} and {source} would both be written to {file}. Rename one, give the "
                    "folder above both, or predict them into separate folders."
                )
    return jobs
