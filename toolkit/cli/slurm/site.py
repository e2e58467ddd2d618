"""The user's Slurm settings: sbatch options and set-up lines, from a site file and from flags."""

import argparse
import os
import re
import shlex
import sys
from dataclasses import dataclass

from toolkit.config.keys import Key, is_missing, shorten, to_bool
from toolkit.config.yaml_text import Plain
from toolkit.utils import UserError, number
from toolkit.utils.errors import errors_in

from ..sections import as_mapping, read_sections

Options = dict[str, str | bool]
"""sbatch options by their long names. True is an option without a value; False leaves one out."""

_COMMON = ("time", "partition", "account", "qos", "job-name", "gres", "cpus-per-task", "mem")
_RESERVED = {
    "signal": "it is how the run is told to save. Use --save-lead",
    "requeue": "it is always on",
    "no-requeue": "the job has to requeue itself",
    "array": "use `toolkit sweep --slurm`, with --jobs",
    "wrap": "the job's command is `toolkit train`. Use --setup",
    "test-only": "use --dry-run",
    "wait": "the command returns once the job is queued",
    "quiet": "the job's id is read from sbatch's output",
}


@dataclass
class Site:
    """The settings for submitting jobs to one cluster.

    Attributes:
        options: The sbatch options.
        setup: Shell lines to run before training starts.
        save_lead: How many seconds before the time limit the run saves. 0 chooses a default.
        python: The interpreter that the job uses, quoted for the shell.
    """

    options: Options
    setup: list[str]
    save_lead: int
    python: str

    @property
    def may_make_files(self) -> bool:
        """Whether a set-up line or an earlier job could provide inputs that are missing now."""
        return bool(self.setup or self.options.get("dependency"))


def add_slurm_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Slurm").add_argument
    add("--site", metavar="FILE", help="a cluster's usual settings (default: $TOOLKIT_SLURM_SITE)")
    for name in _COMMON:
        add(f"--{name}", dest=name, metavar="X", help=f"sbatch's --{name}")
    add("--sbatch", action="append", metavar="NAME[=X]", help="any sbatch option; repeatable")
    add("--setup", action="append", metavar="LINE", help="a shell line to run first; repeatable")
    add(
        "--save-lead",
        type=number(int, 1),
        metavar="SECONDS",
        help="save this long before the time limit (default: 120, or a quarter of a short limit)",
    )


def refuse_slurm_flags(args: argparse.Namespace) -> None:
    for name in ("site", *_COMMON, "sbatch", "setup", "save_lead"):
        if getattr(args, name):
            raise UserError(f"--{name.replace('_', '-')} is for Slurm. Add --slurm, or drop it.")


def site_from_flags(args: argparse.Namespace) -> Site:
    """Read the site file, and let the flags override it. Set-up lines from both are kept."""
    file = os.getenv("TOOLKIT_SLURM_SITE") if args.site is None else args.site
    sections = read_sections(file, ["SBATCH", "SETUP", "SAVE_LEAD", "PYTHON"]) if file else {}
    with errors_in(file):
        written = as_mapping(sections.get("SBATCH", {}), "SBATCH")
        options = dict(map(_option, written, written.values()))
        if len(options) < len(written):
            raise UserError("SBATCH: an option is given twice, in two spellings; keep one.")
        setup = Key(str, many=True).convert(sections.get("SETUP", []), "SETUP")
        lead = Key(int, minimum=0).convert(sections.get("SAVE_LEAD", 0), "SAVE_LEAD")
        python = Key(str).convert(sections.get("PYTHON") or sys.executable, "PYTHON")
    for text in args.sbatch or []:
        name, equals, value = text.partition("=")
        options.update([_option(name, Plain(value) if equals else True)])
    given = vars(args)
    options.update(_option(name, given[name]) for name in _COMMON if given[name] is not None)
    python = shlex.quote(os.path.expanduser(python))
    return Site(options, [*setup, *(args.setup or [])], args.save_lead or lead, python)


def _option(written: str, value: object) -> tuple[str, str | bool]:
    """Return an sbatch option's long name and its value, or refuse the option."""
    name = written.strip().lstrip("-").lower().replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise UserError(
            f"{shorten(written)} is not the long name of an sbatch option. Write it as in "
            "time=4:00:00, or as in exclusive."
        )
    if name in _RESERVED:
        raise UserError(f"The sbatch option {name} cannot be set: {_RESERVED[name]}.")
    if isinstance(value, Plain) and value.lower() in ("yes", "no", "true", "false"):
        value = to_bool(value)
        if name == "kill-on-invalid-dep":  # It takes a word. All others are plain switches.
            value = "yes" if value else "no"
    if isinstance(value, list):
        value = ",".join(Key(str, many=True).convert(value, name))
    if is_missing(value) or value == "":
        raise UserError(f"The sbatch option {name} has no value. For a switch, give true.")
    if not (isinstance(value, str | bool) and str(value).isprintable()):
        raise UserError(f"The sbatch option {name} is {shorten(value)}; expected one line.")
    return name, value
