"""Makes links that leave `docs/` work on the site.

Pages link to the projects' READMEs and to source files by their paths in the repository, so that
the links work in plain Markdown. The site is built from one folder, so each such target is given a
place in it, and the links are rewritten to lead there.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"

_PICTURES = (".png", ".gif", ".jpg", ".svg")
_LANGUAGES = {".py": "python", ".yaml": "yaml", ".yml": "yaml", ".toml": "toml"}
# Code is matched first and left as it is, because it may hold text that looks like a link.
_CODE_OR_LINK = re.compile(
    r"^ *```.*?^ *```|`[^`\n]*`|\]\((?![a-z]+:)(?P<target>[^)#\s]+)(?P<anchor>#[^)\s]*)?\)",
    re.MULTILINE | re.DOTALL,
)


def site_uri(path: Path) -> str:
    """Where a file or folder of the repository is on the site."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    name = path.relative_to(ROOT).as_posix()
    if name == "README.md":
        return "index.md"
    if path.parent == ROOT and path.suffix == ".md":
        return f"about/{name.lower()}"
    if path.suffix in (".md", *_PICTURES):
        return name
    return f"source/{name.lstrip('.')}.md"


def site_content(path: Path) -> str | bytes:
    """What the site shows for a file or folder of the repository."""
    if path.suffix == ".md":
        text = relinked(path.read_text("utf-8"), path)
        return re.sub(r"^\|.*", _unescape_bars_in_code, text, flags=re.MULTILINE)
    if path.suffix in _PICTURES or path.is_relative_to(DOCS):
        return path.read_bytes()
    heading = f"---\nsearch: {{exclude: true}}\n---\n# `{path.relative_to(ROOT)}`\n\n"
    if path.is_dir():
        names = sorted(entry.name for entry in path.iterdir() if entry.name != "__pycache__")
        return heading + "This folder holds:\n\n" + "".join(f"- `{name}`\n" for name in names)
    fence = "`" * 6  # longer than any fence inside the file
    return f"{heading}{fence}{_LANGUAGES.get(path.suffix, '')}\n{path.read_text('utf-8')}{fence}\n"


def _unescape_bars_in_code(row: re.Match[str]) -> str:
    """In a table's code, GitHub needs a backslash before a bar, and the site would show it."""
    return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])


def relinked(markdown: str, page: Path) -> str:
    """The text of `page` with links that are right on the site.

    A link to a missing file is left as it is, for the build to report.
    """

    def replace(match: re.Match[str]) -> str:
        target = _target(match, page)
        if target is None:
            return match[0]
        uri = posixpath.relpath(f"/{site_uri(target)}", posixpath.dirname(f"/{site_uri(page)}"))
        return f"]({uri}{match['anchor'] or ''})"

    return _CODE_OR_LINK.sub(replace, markdown)


def linked_from_outside_docs(pages: Iterable[Path]) -> list[Path]:
    """The files and folders outside `docs/` that can be reached from `pages` by following links."""
    found: set[Path] = set()
    unread = list(pages)
    while unread:
        new = {path for path in _targets(unread.pop()) if not path.is_relative_to(DOCS)} - found
        found |= new
        unread += [path for path in new if path.suffix == ".md"]
    return sorted(found)


def _targets(page: Path) -> Iterator[Path]:
    for match in _CODE_OR_LINK.finditer(page.read_text("utf-8")):
        if target := _target(match, page):
            yield target


def _target(match: re.Match[str], page: Path) -> Path | None:
    """The existing file or folder that a link names. A folder's README stands for the folder."""
    if not match["target"]:
        return None
    path = (page.parent / match["target"]).resolve()
    if not (path.exists() and path.is_relative_to(ROOT)):
        return None
    return path / "README.md" if (path / "README.md").exists() else path
