"""Reading a label file within its limit of size. Every fault names the file."""

import json
import os
from contextlib import suppress
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from ...utils.errors import UserError

MAX_LABEL_MIB = 16  # A file for one image.
MAX_DOCUMENT_MIB = 2048  # A file for a whole split.


def read_bytes(path: str, limit_mib: int = MAX_LABEL_MIB) -> bytes:
    try:
        if os.path.getsize(path) > limit_mib << 20:
            raise UserError(f"{path}: larger than the limit of {limit_mib:,} MiB for such a file. Split it up.")
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from None


def head_of(path: str) -> str:
    """Enough of a file's text to tell its format, even if its encoding is one that will be refused."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read(1 << 16).replace(b"\0", b"").decode("utf-8-sig", errors="ignore")
    return ""


def read_text(path: str, limit_mib: int = MAX_LABEL_MIB) -> str:
    try:
        return read_bytes(path, limit_mib).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line_number}: not UTF-8 text. Save the file as UTF-8.") from None


def read_lines(path: str, limit_mib: int = MAX_LABEL_MIB) -> list[tuple[str, str]]:
    """The place and the stripped text of each line that is not blank."""
    lines = map(str.strip, read_text(path, limit_mib).splitlines())
    return [(f"{path}, line {number}", line) for number, line in enumerate(lines, 1) if line]


def read_json(path: str) -> Any:
    try:
        return json.loads(read_bytes(path, MAX_DOCUMENT_MIB))
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise UserError(f"{place}: not valid JSON ({error.msg}). Correct it or export it again.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text. Save the file as UTF-8.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}: nested too deeply, or holds an endless number. Export it again.") from None


def read_xml(path: str, limit_mib: int = MAX_LABEL_MIB) -> Element:
    """With tags in lower case and no namespaces, and texts stripped."""
    try:
        root = ElementTree.fromstring(read_bytes(path, limit_mib).lstrip())
    except DefusedXmlException:
        raise UserError(f"{path}: declares XML entities, which are refused. Delete its DOCTYPE.") from None
    except (ParseError, LookupError, ValueError) as error:
        raise UserError(f"{path}: not valid XML ({error}). Correct it, and save it as UTF-8.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
        element.text = (element.text or "").strip()
    return root
