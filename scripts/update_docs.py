"""Rewrites the docs' figures and generated parts from results/ and the source. With --check, it only compares.

A generated part lies between `<!-- generated: FUNCTION ARGUMENT... -->` and `<!-- end -->`.
"""

import re
import sys
from pathlib import Path

import doc_figures
import doc_lessons
import doc_reference
import doc_tables

from warpsmith.runtime.cache import write_atomically

ROOT = Path(__file__).parent.parent
PART = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
GENERATORS = vars(doc_lessons) | vars(doc_reference) | vars(doc_tables)


def generate(found: re.Match[str]) -> str:
    function, *arguments = found[2].split()
    return f"{found[1]}\n{GENERATORS[function](*arguments)}\n\n{found[3]}"


def main() -> int:
    pages = [*ROOT.glob("README*.md"), *ROOT.glob("docs/**/*.md")]
    wanted = {page: PART.sub(generate, page.read_text(encoding="utf-8")) for page in pages}
    wanted |= {ROOT / "docs" / "figures" / name: text for name, text in doc_figures.everything().items()}
    stale = [path for path, text in wanted.items() if not path.exists() or path.read_text("utf-8") != text]
    for path in stale:
        print(path.relative_to(ROOT))
        if "--check" not in sys.argv:
            write_atomically(path, wanted[path].encode())
    return int("--check" in sys.argv and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
