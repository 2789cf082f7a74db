"""For MkDocs. A line that only links to a source file, which is what GitHub shows, becomes that file's listing."""

import re

SOURCE_LINK = re.compile(r"^\[(\S+)\]\(\.\./\.\./src/warpsmith/(\S+)\)$", re.MULTILINE)


def on_page_markdown(markdown: str, **_: object) -> str:
    return SOURCE_LINK.sub(r'```cuda title="\1"\n--8<-- "\2"\n```', markdown)
