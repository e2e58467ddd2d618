"""Write the reference into `docs/`, and gather the site's pages in `build/manual/`."""

import logging.handlers
import shutil
import sys
from pathlib import Path

from . import links
from .links import DOCS, ROOT
from .reference import generated_pages


def _write(folder: Path, files: dict[str, str | bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def main() -> None:
    warnings = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("griffe").addHandler(warnings)
    reference = generated_pages()
    site_source = ROOT / "build" / "manual"
    for folder in DOCS / "reference", site_source:
        shutil.rmtree(folder, ignore_errors=True)
    _write(DOCS, dict(reference))
    files = [ROOT / "README.md", *(path for path in DOCS.rglob("*") if path.is_file())]
    files += links.linked_from_outside_docs(path for path in files if path.suffix == ".md")
    _write(site_source, {links.site_uri(path): links.site_content(path) for path in files})
    if warnings.buffer:  # A docstring contradicts its signature, or is malformed.
        sys.exit("\n".join(record.getMessage() for record in warnings.buffer))


if __name__ == "__main__":
    main()
