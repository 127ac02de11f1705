"""A MkDocs hook that takes the navigation from `index.md`, the manual's one table of contents.

Each second-level heading there becomes a section, and each table row that begins with a link
becomes one of its pages. A page that is not listed fails the strict build.
"""

import re
from pathlib import Path


def on_config(config):
    """Set `nav` from the table of contents."""
    index = Path(config.docs_dir, "index.md").read_text(encoding="utf-8")
    config.nav = ["index.md"]
    for section in index.split("\n## ")[1:]:
        heading, _, body = section.partition("\n")
        pages = re.findall(r"^\| \[(.+?)\]\((.+?\.md)\)", body, re.MULTILINE)
        config.nav.append({heading: [{title: path} for title, path in pages]})
