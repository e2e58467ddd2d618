"""`toolkit export`: write a checkpoint's model for use without this toolkit."""

from pathlib import Path

from toolkit.runs import weights_path
from toolkit.utils import ArgumentParser, UserError
from toolkit.utils.overwriting import protecting_files

_FORMATS = ("safetensors", "pt2", "onnx")

_EXAMPLES = """\
examples:
  %(prog)s output/quickstart --format onnx
  %(prog)s output/quickstart/model_final.pth --output model.safetensors
  %(prog)s output/language/banking77 --format transformers --output intents
"""


def main(argv: list[str]) -> None:
    parser = ArgumentParser(
        prog="toolkit export",
        description="Write a model as safetensors, torch.export (pt2) or ONNX, or in a format\n"
        "that a plugin adds. The result is read back, and kept only if it agrees with the live\n"
        "model. `toolkit list export_formats` shows all formats.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a run's folder, or a checkpoint")
    add("--format", type=str.lower, metavar="NAME", help="default: by the suffix of --output")
    add("-o", "--output", metavar="PATH", help="default: beside the checkpoint")
    parser.add_plugins()
    parser.add_overwrite()
    args = parser.parse_args(argv)
    checkpoint = weights_path(args.checkpoint)
    target = _target(checkpoint, args.format, args.output)

    from toolkit.engine import load_task
    from toolkit.engine.inference.export import export_task

    task = load_task(checkpoint, args.plugin, ["MODEL.DEVICE", "cpu"])
    with protecting_files(args.overwrite, target, [checkpoint]):
        gap = export_task(task, target, args.format or "")
    files = target.rglob("*") if target.is_dir() else [target]
    size = sum(file.stat().st_size for file in files if file.is_file()) / 1e6
    checked = "" if gap is None else f" Largest difference from the live model: {gap:.2g}."
    print(f"Wrote {target} ({size:.2f} MB).{checked}")


def _target(checkpoint: str, kind: str | None, output: str | None) -> Path:
    if output is not None:
        target = Path(output).expanduser()
        # A plugin's format may be a folder, or have any suffix.
        allowed = [f".{name}" for name in _FORMATS if kind in (None, name)]
        if allowed and target.suffix.lower() not in allowed:
            raise UserError(f"--output must end in {' or '.join(allowed)}, but is {output}.")
        return target
    if kind is None:
        raise UserError(f"Give --format ({', '.join(_FORMATS)}), or --output with such a suffix.")
    source = Path(checkpoint).expanduser()
    folder = source.parent if source.exists() else Path()  # The checkpoint may be a URL.
    return folder / f"{source.stem}.{kind}"
