"""The README, the changelog and every page of docs/, taken apart."""

import re
import shlex
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt  # which rich needs

ROOT = Path(__file__).parents[2]


class Page:
    def __init__(self, path):
        self.path, self.text = path, path.read_text()
        self.name = str(path.relative_to(ROOT))
        self._tokens = MarkdownIt().enable("table").parse(self.text)
        self._inline = [child for token in self._tokens for child in token.children or ()]

    @cached_property
    def fences(self):
        """The language and the text of each block. A diff counts as the Python that it leaves."""
        fences = [(token.info, token.content) for token in self._tokens if token.type == "fence"]
        return [
            ("python", "".join(re.findall(r"^[ +](.*\n)", text, re.M)))
            if language == "diff"
            else (language, text)
            for language, text in fences
        ]

    def blocks(self, *languages):
        return [text for language, text in self.fences if language in languages]

    @cached_property
    def spans(self):
        """What is in single backticks."""
        return [token.content for token in self._inline if token.type == "code_inline"]

    @cached_property
    def links(self):
        targets = [token.attrGet("href") or token.attrGet("src") for token in self._inline]
        targets += re.findall(r'<(?:img|source) [^>]*src(?:set)?="([^"]+)"', self.text)
        return [target for target in targets if target and "://" not in target]

    @cached_property
    def anchors(self):
        """As GitHub makes them."""
        anchors = []
        for token, title in zip(self._tokens, self._tokens[1:], strict=False):
            if token.type == "heading_open":
                text = "".join(child.content for child in title.children)
                anchors.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
        repeats = [anchors[:index].count(anchor) for index, anchor in enumerate(anchors)]
        return {f"{a}-{n}" if n else a for a, n in zip(anchors, repeats, strict=True)}

    @cached_property
    def commands(self):
        """The lines of its shell blocks, as words."""
        text = "\n".join(self.blocks("", "sh", "bash", "console")).replace("\\\n", " ")
        lines = re.findall(r"^(?:\$ )?(?:\w+=\S+ )*(?:\S*/)?((?:paceline|python) .*)", text, re.M)
        return [shlex.split(line, comments=True) for line in lines]

    def section(self, title):
        """From the heading that starts so to the next of its level."""
        found = re.search(rf"^## {re.escape(title)}.*?(?=^## |\Z)", self.text, re.M | re.S)
        assert found, f"{self.name} has no heading {title}"
        return found[0]


_PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {page.name: page for page in map(Page, _PATHS)}
TASKS = re.findall(r"^\| \[.*?\]\((docs/.*?)\) \|", PAGES["README.md"].text, re.M)


def every(*languages):
    """The blocks of all pages, by an id for pytest."""
    return {
        f"{name}-{number}": block
        for name, page in PAGES.items()
        for number, block in enumerate(page.blocks(*languages), 1)
    }
