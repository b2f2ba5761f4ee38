"""Builds the nbdev site in _docs, with the README as its first page, and fails on a broken link."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "_docs"


def write_index() -> None:
    text = re.sub(r"\]\((?!\w+:|#)", "](../", (ROOT / "README.md").read_text("utf-8"))
    (ROOT / "nbs" / "index.md").write_text(text.replace("](../nbs/", "]("), "utf-8")


def bring_in(page: Path) -> None:
    """Copy into the site what `page` links to elsewhere in the repository, such as a figure."""

    def moved(link: re.Match[str]) -> str:
        source = (page.parent / link[2]).resolve()
        if source.is_relative_to(SITE) or not source.is_relative_to(ROOT) or not source.is_file():
            return link[0]
        copy = SITE / "files" / source.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
        return f'{link[1]}="{Path(os.path.relpath(copy, page.parent)).as_posix()}"'

    page.write_text(re.sub(r'\b(href|src)="([./]+/[^"#]+)"', moved, page.read_text("utf-8")), "utf-8")


@cache
def contents(page: Path) -> tuple[set[str], set[str]]:
    """The anchors and the links of `page`."""
    tags = BeautifulSoup(page.read_text("utf-8"), "html.parser").find_all(True)
    links = {str(tag[key]) for tag in tags for key in ("href", "src") if tag.has_attr(key)}
    return {str(tag["id"]) for tag in tags if tag.has_attr("id")}, links


def broken(page: Path) -> Iterator[str]:
    for link in sorted(contents(page)[1]):
        if (parts := urlsplit(link)).scheme or parts.netloc:
            continue
        target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
        found = target.is_relative_to(SITE) and target.exists()
        if not found or (
            parts.fragment and target.suffix == ".html" and unquote(parts.fragment) not in contents(target)[0]
        ):
            yield f"{page.relative_to(SITE)}: {link}"


def main() -> None:
    if not shutil.which("quarto"):  # nbdev would install it, as root
        sys.exit("The site needs quarto. `make docs` installs it.")
    write_index()
    subprocess.run(["nbdev-docs"], cwd=ROOT, check=True)
    pages = sorted(SITE.rglob("*.html"))
    for page in pages:
        bring_in(page)
    if faults := [fault for page in pages for fault in broken(page)]:
        sys.exit("\n".join(["Broken links:", *faults]))
    print(f"{len(pages)} pages, and no broken link: {SITE / 'index.html'}")


if __name__ == "__main__":
    main()
