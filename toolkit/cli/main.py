"""Dispatch to a subcommand.

Each subcommand is a module with a function `main(argv)`, and is imported only when it is used.
"""

import importlib.metadata
import sys
from collections.abc import Sequence

import toolkit
from toolkit.utils import UserError, did_you_mean, exit_status

COMMANDS = {
    "train": "train, resume or evaluate the model that a config describes",
    "submit": "send a run to Slurm, requeueing it until it is done",
    "sweep": "run a grid or random search of configs",
    "compare": "tabulate and plot runs",
    "predict": "apply a checkpoint to new images or texts",
    "sample": "generate images, clips or text from a checkpoint",
    "export": "write a checkpoint as safetensors, torch.export or ONNX",
    "preview": "draw one augmented batch",
    "list": "show the registered components and the recipes",
    "new": "start a plugin project",
    "check": "audit a config's components: resume, processes, chunks, devices",
}


def _added_commands() -> dict[str, importlib.metadata.EntryPoint]:
    """Return installed plugins' commands, without importing them. Built-in names are left out."""
    points = importlib.metadata.entry_points(group="toolkit.commands")
    return {point.name: point for point in points if point.name not in COMMANDS}


def _usage() -> str:
    lines = [f"  {name:<9}{summary}" for name, summary in COMMANDS.items()]
    if added := _added_commands():
        lines += ["\nfrom plugins:", *(f"  {name}" for name in sorted(added))]
    footer = "\n`toolkit COMMAND --help` explains one. Try: toolkit train --config-file quickstart"
    return "\n".join(["usage: toolkit COMMAND ...\n\ncommands:", *lines, footer])


def run(argv: Sequence[str]) -> int | None:
    """Run a `toolkit` command in this process, and let its errors propagate.

    Args:
        argv: The words after `toolkit`, such as `["sample", "model_final.pth"]`.

    Returns:
        The command's exit status. None means success.

    Raises:
        UserError: If there is no such command, or the command finds a mistake in its input.
        SystemExit: After a command's `--help`, or if its flags cannot be parsed.
    """
    name, *words = argv or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(toolkit.__version__ if name == "--version" else _usage())
        return 0
    if name in COMMANDS:
        module = "listing" if name == "list" else name
        command = importlib.import_module(f"toolkit.cli.{module}").main
    elif name in (added := _added_commands()):
        command = added[name].load()
    else:
        raise UserError(
            f"There is no command {name!r}. {did_you_mean(name, [*COMMANDS, *added], 30)}"
        )
    return command(words)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a `toolkit` command in this process, and print any error as the command line does.

    Args:
        argv: The words after `toolkit`. None means `sys.argv[1:]`.

    Returns:
        The exit status: 0 for success, 1 for a failure, 2 for a mistake in the input, and 75 for a
            run that a signal stopped.

    Raises:
        SystemExit: After a command's `--help`, or if its flags cannot be parsed.
    """
    return exit_status(run, sys.argv[1:] if argv is None else argv)
