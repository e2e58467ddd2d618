"""`toolkit predict`: a checkpoint's predictions, in the form that its task chooses."""

from toolkit.utils import ArgumentParser, PredictionRequest, UserError, allocator
from toolkit.utils.arguments import positive_int

_EXAMPLES = """\
examples:
  %(prog)s output/quickstart shoe.jpg
  %(prog)s output/quickstart photos/ --top 1 --output predictions.csv
  %(prog)s output/quickstart photos/ --embeddings --output features.npz
  %(prog)s output/segmenter/model_final.pth scans/ --output masks/ --draw
"""


def main(argv: list[str]) -> None:
    parser = ArgumentParser(
        prog="toolkit predict",
        description="Apply a checkpoint to new inputs. Classes, label sets and numbers are\n"
        "printed or written as CSV, masks as PNG files, and boxes as COCO results JSON.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a run's folder, or a checkpoint")
    add("inputs", nargs="+", metavar="INPUT", help="files, folders to search, or texts")
    add("-o", "--output", metavar="PATH", help="a file, or a folder for masks; - is the terminal")
    add("--top", type=positive_int, metavar="K", help="classes per input (default: 3)")
    add("--draw", "--overlays", action="store_true", help="also draw masks or boxes on the images")
    add("--embeddings", action="store_true", help="write each input's features, as CSV or .npz")
    parser.add_plugins()
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    add("--batch-size", type=positive_int, default=32, metavar="N", help="default: 32")
    parser.add_overwrite()
    args = parser.parse_args(argv)
    request = PredictionRequest(args.inputs, args.output, args.batch_size, args.top, args.draw)

    import torch

    from toolkit.engine import load_task, write_embeddings
    from toolkit.modeling.cpu_kernels.inference import fast_inference
    from toolkit.utils.overwriting import protecting_files

    allocator.tune()
    task = load_task(args.checkpoint, args.plugin, ["MODEL.DEVICE", args.device])
    output = None if args.output == "-" else args.output
    with (
        torch.no_grad(),
        fast_inference(task, task.cfg),
        protecting_files(args.overwrite, output, args.inputs),
    ):
        if args.embeddings:
            write_embeddings(task, request)
        else:
            task.write_predictions(request)
    if request.failed:
        total = request.done + request.failed
        raise UserError(f"{request.failed} of {total} inputs could not be read; see above.")
