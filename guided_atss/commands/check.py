"""``guided-atss check``."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

from ..data.check import Report, check_dataset, contact_sheet
from ..data.dataset import load_dataset
from ..data.problems import DataError, Kind, Problem
from ..utils.console import logger
from ..utils.errors import UserError
from ..utils.outputs import is_sealed, refuse_to_replace

SHEET = Path("output/contact_sheet.jpg")


def check(
    data: list[str], size: int, sheet: Path | None = None, as_json: bool = False, tile: int | None = None
) -> bool:
    """Print the report and draw the contact sheet. True if nothing would stop training."""
    if sheet is not None and _inside(sheet, data):
        raise UserError(f"{sheet} is inside the data folder, where it would count as an image. Choose another --sheet.")
    try:
        dataset = load_dataset(data)
    except UserError as error:
        if as_json:
            problems = error.problems if isinstance(error, DataError) else [Problem(Kind.BAD_LABELS, str(error))]
            print(json.dumps(Report([], {}, problems).to_json()))
        raise
    report = check_dataset(dataset, short_side=size, max_size=size * 4 // 3, tile=tile)
    print(json.dumps(report.to_json()) if as_json else report.summary())
    sheet = sheet or _default_sheet(data)
    refuse_to_replace(sheet, is_sealed)
    contact_sheet(dataset.without(report.bad_images), sheet)
    logger.info(f"See that the boxes sit on their objects: {sheet}")
    return all(problem.kind.severity != "error" for problem in report.problems)


def _default_sheet(data: list[str]) -> Path:
    """In a temporary folder, where the usual place is inside the data or holds a file of the user's."""
    if not _inside(SHEET, data):
        with suppress(UserError):
            refuse_to_replace(SHEET, is_sealed)
            return SHEET
    return Path(tempfile.mkdtemp(prefix="guided_atss_")) / SHEET.name


def _inside(path: Path, data: list[str]) -> bool:
    sources = (Path(source).expanduser().resolve() for source in data)
    return any(path.resolve().is_relative_to(source.parent if source.is_file() else source) for source in sources)
