"""The user's Slurm settings: sbatch options and set-up lines, from a site file and from flags."""

import argparse
import dataclasses
import os
import re
from pathlib import Path

from toolkit.cli.sections import as_mapping, read_sections
from toolkit.config.keys import Key, is_missing, shorten, to_bool
from toolkit.config.yaml_text import Plain
from toolkit.utils import UserError
from toolkit.utils.arguments import positive_int
from toolkit.utils.errors import errors_in
from toolkit.utils.file_io import local_path

SITE_VARIABLE = "TOOLKIT_SLURM_SITE"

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


@dataclasses.dataclass
class Site:
    """The settings for submitting jobs to one cluster.

    Attributes:
        options: The sbatch options.
        setup: Shell lines to run before training starts.
        save_lead: How many seconds before the time limit the run saves. 0 chooses a default.
        python: The interpreter that the job uses. If empty, it is the current one.
    """

    options: Options = dataclasses.field(default_factory=dict)
    setup: list[str] = dataclasses.field(default_factory=list)
    save_lead: int = 0
    python: str = ""

    @property
    def may_make_files(self) -> bool:
        """Whether a set-up line or an earlier job could provide inputs that are missing now."""
        return bool(self.setup or self.options.get("dependency"))

    def set_option(self, written: str, value: object) -> None:
        name = written.strip().lstrip("-").lower().replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise UserError(
                f"{shorten(written)} is not the long name of an sbatch option. Write it as in "
                "time=4:00:00, or as in exclusive."
            )
        if name in _RESERVED:
            raise UserError(f"The sbatch option {name} cannot be set: {_RESERVED[name]}.")
        if isinstance(value, Plain) and value.lower() in ("yes", "no", "true", "false"):
            # This option of Slurm takes the word yes or no. All others are plain switches.
            takes_words = name == "kill-on-invalid-dep"
            on = to_bool(value)
            value = ("yes" if on else "no") if takes_words else on
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = ",".join(value)
        if is_missing(value) or value == "":
            raise UserError(f"The sbatch option {name} has no value. For a switch, give true.")
        if not (isinstance(value, bool) or (isinstance(value, str) and value.isprintable())):
            raise UserError(f"The sbatch option {name} is {shorten(value)}; expected one line.")
        self.options[name] = value


def add_slurm_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Slurm").add_argument
    add("--site", metavar="FILE", help=f"a cluster's usual settings (default: ${SITE_VARIABLE})")
    for name in _COMMON:
        add(f"--{name}", metavar="X", help=f"sbatch's --{name}")
    add("--sbatch", action="append", metavar="NAME[=X]", help="any sbatch option; repeatable")
    add("--setup", action="append", metavar="LINE", help="a shell line to run first; repeatable")
    add(
        "--save-lead",
        type=positive_int,
        metavar="SECONDS",
        help="save this long before the time limit (default: 120, or a quarter of a short limit)",
    )


def slurm_flags_given(args: argparse.Namespace) -> list[str]:
    names = ("site", *_COMMON, "sbatch", "setup", "save-lead")
    return [f"--{name}" for name in names if getattr(args, name.replace("-", "_")) is not None]


def site_from_flags(args: argparse.Namespace) -> Site:
    """Read the site file, and let the flags override it. Set-up lines from both are kept."""
    file = os.environ.get(SITE_VARIABLE) if args.site is None else args.site
    site = read_site_file(local_path(file)) if file else Site()
    for text in args.sbatch or []:
        name, equals, value = text.partition("=")
        site.set_option(name, Plain(value) if equals else True)
    for name in _COMMON:
        value = getattr(args, name.replace("-", "_"))
        if value is not None:
            site.set_option(name, value)
    site.setup += args.setup or []
    site.save_lead = args.save_lead or site.save_lead
    return site


def read_site_file(path: Path) -> Site:
    sections = read_sections(path, ("SBATCH", "SETUP", "SAVE_LEAD", "PYTHON"))
    site = Site()
    with errors_in(path):
        for count, item in enumerate(as_mapping(sections.get("SBATCH", {}), "SBATCH").items(), 1):
            site.set_option(*item)
            if len(site.options) < count:
                raise UserError(f"SBATCH: {item[0]} is given twice; keep one.")
        site.setup = list(Key(str, many=True).convert(sections.get("SETUP", []), "SETUP"))
        site.save_lead = Key(int, minimum=0).convert(sections.get("SAVE_LEAD", 0), "SAVE_LEAD")
        site.python = Key(str).convert(sections.get("PYTHON", ""), "PYTHON")
    return site
