"""The commands and programs that the README and the docs show."""

import re
import shlex
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in CHECKOUT.glob("docs/*.md"))]


def examples(page):
    """In order: ("sh", one command) or ("python", one block)."""
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text_of(page), re.S):
        if language == "python":
            yield language, block
        else:
            commands = re.findall(r".*<<END\n(?s:.*?)\nEND|\S.*", block.replace("\\\n", ""))
            yield from ((language, command) for command in commands)


def seesay_arguments(command):
    """None unless it is a `seesay` command."""
    return shlex.split(command, comments=True)[1:] if command.startswith("seesay ") else None


def text_of(page):
    return (CHECKOUT / page).read_text()
