"""Parse the README and the manual into code blocks, links and inline code."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

from tests.samples import ROOT

_NON_EXECUTABLE_LANGUAGES = {"csv", "jsonc", "nginx", "toml", "yaml"}


@dataclass
class CodeBlock:
    language: str
    text: str

    @property
    def commands(self):
        """The argument list of each command. In a transcript, commands follow a `$` prompt."""
        lines = self.text.replace("\\\n", " ").splitlines()
        lines = [line[2:] for line in lines if line.startswith("$ ")] or lines
        is_shell = self.language == "sh" or "$ " in self.text
        lines = [line for line in lines if is_shell or line.startswith("ganaudit ")]
        return [arguments for line in lines if (arguments := shlex.split(line, comments=True))]


@dataclass
class Page:
    path: Path
    anchors: list[str] = field(default_factory=list)
    blocks: list[tuple[str, CodeBlock]] = field(default_factory=list)  # with the heading's anchor
    links: list[str] = field(default_factory=list)
    inline_code: list[str] = field(default_factory=list)

    def __post_init__(self):
        tokens = MarkdownIt().enable("table").parse(self.path.read_text(encoding="utf-8"))
        for token, next_token in zip(tokens, [*tokens[1:], None], strict=True):
            if token.type == "heading_open":
                slug = re.sub(r"[^\w -]", "", next_token.content.lower())  # as GitHub does
                self.anchors.append(slug.replace(" ", "-"))
            elif token.type in ("fence", "code_block"):
                self.blocks.append((self.anchors[-1], CodeBlock(token.info, token.content)))
            for child in token.children or []:
                self.links += [child.attrs[key] for key in ("href", "src") if key in child.attrs]
                if child.type == "code_inline":
                    self.inline_code.append(child.content)


PAGES = {
    path.relative_to(ROOT).as_posix().removeprefix("docs/"): Page(path)
    for pattern in ("*.md", "docs/*.md", "fixtures/*.md")
    for path in sorted(ROOT.glob(pattern))
}


def _collect_blocks(accepts_language):
    """Return the blocks by `page#anchor`. A second block under one heading gets the suffix /2."""
    blocks = {}
    block_counts = Counter()
    for page_name, page in PAGES.items():
        for anchor, block in page.blocks:
            if accepts_language(block.language):
                key = f"{page_name}#{anchor}"
                block_counts[key] += 1
                blocks[key if block_counts[key] == 1 else f"{key}/{block_counts[key]}"] = block
    return blocks


EXAMPLES = _collect_blocks(lambda language: language not in _NON_EXECUTABLE_LANGUAGES)
CONFIG_EXAMPLES = _collect_blocks(lambda language: language == "toml")
