"""Results in a project's README, each between the comments ``<!-- NAME -->`` and ``<!-- end -->``."""

import re
from pathlib import Path

from guided_atss import UserError
from guided_atss.utils.files import replacing


def write_section(readme: Path, name: str, text: str) -> None:
    """Replace the section of this name, or else add it at the end."""
    content = readme.read_text(encoding="utf-8") if readme.exists() else ""
    start = f"<!-- {name} -->"
    section = f"{start}\n{text.strip()}\n<!-- end -->"
    if start not in content:
        content = f"{content}\n{section}\n"
    elif found := re.search(rf"{re.escape(start)}((?!<!--).)*<!-- end -->", content, re.DOTALL):
        content = content.replace(found[0], section)
    else:
        raise UserError(f"{readme}: the next comment after {start} is not <!-- end -->. Close the section with that.")
    with replacing(readme) as file:
        file.write(content.encode())
