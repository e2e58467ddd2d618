"""`toolkit predict`: classify image files with a checkpoint."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from toolkit.utils import ArgumentParser, UserError
from toolkit.utils.arguments import positive_int

_EXAMPLES = """\
examples:
  %(prog)s output/quickstart/model_final.pth shoe.jpg
  %(prog)s output/quickstart/model_final.pth photos/ --top 1 --output predictions.csv
"""

Row = tuple[str, list[tuple[str, float]]]


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="toolkit predict",
        description="Print the likeliest classes of images, or write them as CSV.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint of a classifier")
    add("images", nargs="+", metavar="IMAGE", help="image files, or folders to search")
    add("--top", type=positive_int, default=3, metavar="K", help="classes per image (default: 3)")
    add("-o", "--output", metavar="FILE.csv", help="write CSV; - writes it to standard output")
    add("--plugin", action="append", default=[], help="a file or module that the model needs")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    add("--batch-size", type=positive_int, default=32, metavar="N", help="default: 32")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if args.output not in (None, "-") and not args.output.lower().endswith(".csv"):
        raise UserError(f"--output must be a .csv file or -, not {args.output}.")
    paths = [path for name in args.images for path in _image_paths(name)]

    from toolkit.engine.inference.predictor import DefaultPredictor
    from toolkit.utils.file_io import atomic_write

    overrides = ["MODEL.DEVICE", args.device]
    predictor = DefaultPredictor(args.checkpoint, args.plugin, overrides, args.batch_size)
    top, unreadable = min(args.top, len(predictor.classes)), list[str]()
    rows = _classify(predictor, paths, top, unreadable)
    if args.output is None:
        sys.stdout.writelines(_text_lines(rows, width=min(max(map(len, paths)), 60)))
    elif args.output == "-":
        sys.stdout.writelines(map(_encodable, _csv_lines(rows, top)))
    else:
        with atomic_write(Path(args.output).expanduser()) as file:
            file.writelines(_encodable(line).encode() for line in _csv_lines(rows, top))
            if len(unreadable) == len(paths):  # keep an earlier file, rather than an empty one
                raise UserError("No image could be read, so nothing was written.")
        print(f"Wrote {len(paths) - len(unreadable)} predictions to {args.output}")
    if unreadable:
        raise UserError(f"{len(unreadable)} of {len(paths)} files could not be read; see above.")


def _image_paths(name: str) -> list[str]:
    from toolkit.data import find_images
    from toolkit.utils.file_io import local_path

    path = local_path(name)
    if not path.exists():
        raise UserError(f"There is no file or folder {name}.")
    if not path.is_dir():
        return [str(path)]
    if not (found := [str(image) for image in find_images(path)]):
        raise UserError(f"There are no images in {name} or its subfolders.")
    return found


def _classify(predictor: Any, paths: list[str], top: int, unreadable: list[str]) -> Iterator[Row]:
    """The top classes of each file. One that cannot be read is reported and noted, not fatal."""

    def readable() -> Iterator[tuple[str, Any]]:
        for path in paths:
            try:
                yield path, predictor.preprocess(path)
            except UserError as error:
                print(error, file=sys.stderr)
                unreadable.append(path)

    files = readable()
    while batch := list(itertools.islice(files, predictor.batch_size)):
        names, inputs = zip(*batch, strict=True)
        for name, prediction in zip(names, predictor.classify(inputs), strict=True):
            yield name, prediction.top(top)


def _text_lines(rows: Iterable[Row], width: int) -> Iterator[str]:
    for path, classes in rows:
        line = f"{path:{width}}  " + ", ".join(f"{name} {share:.1%}" for name, share in classes)
        yield "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) + "\n"


def _csv_lines(rows: Iterable[Row], top: int) -> Iterator[str]:
    from toolkit.evaluation.classification_report import csv_line

    ranks = ["", *(f"_{rank}" for rank in range(2, top + 1))]
    yield csv_line(["path", *(name + rank for rank in ranks for name in ("label", "probability"))])
    for path, classes in rows:
        yield csv_line([path, *itertools.chain.from_iterable(classes)])


def _encodable(text: str) -> str:
    """`text` with the bytes of a file name that are not UTF-8 spelt out."""
    return text.encode(errors="backslashreplace").decode()
