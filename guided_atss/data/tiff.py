"""The TIFF files of sensors and GIS programs, whose deep values and extra bands Pillow drops or refuses."""

import logging
from typing import BinaryIO

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from .pixel_rules import is_transparency, over_white, scale_to_content

MAX_BYTES = 4 * 2**30
_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # its remarks on odd tags would go to standard error


def first_page(file: BinaryIO) -> TiffPage | None:
    """None if the file is no TIFF."""
    magic = file.read(4)
    file.seek(0)
    if magic not in _MAGIC:
        return None
    page = TiffFile(file).pages.first
    if "DNGVersion" in page.tags or page.is_reduced:
        raise ValueError("it is a raw photo or starts with a preview; export it as JPEG, PNG or plain TIFF")
    return page


def count_pages(page: TiffPage) -> int:
    """Of the file that has this page. Overviews and masks are not counted."""
    others = (other.aspage() for other in page.parent.pages[1:])
    return 1 + sum(not (other.is_reduced or other.is_mask) for other in others)


def holds_sensor_data(page: TiffPage) -> bool:
    """Whether it has more than plain bytes of gray or of colour."""
    if page.photometric not in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
        return False
    return page.dtype not in (np.uint8, np.bool_) or page.samplesperpixel > _stated_bands(page)


def read_bands(page: TiffPage) -> np.ndarray:
    """``(H, W, 3)`` bytes of the first three bands, or ``(H, W, 1)`` of the first if there are fewer."""
    if page.nbytes > MAX_BYTES:
        raise ValueError(f"its bands take more than the limit of {MAX_BYTES // 2**30} GiB")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (bands, H, W, 1) or (1, H, W, bands)
    bands = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    count = 3 if page.samplesperpixel >= 3 else 1
    no_data = page.nodata if "GDAL_NODATA" in page.tags else None
    colours = scale_to_content(bands[..., :count], no_data)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colours = 255 - colours
    if page.samplesperpixel > count:
        premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        maybe_alpha = not page.extrasamples or page.extrasamples[-1] == EXTRASAMPLE.UNASSALPHA
        if premultiplied or (maybe_alpha and is_transparency(bands[..., -1])):
            return over_white(colours, bands[..., -1], premultiplied)
    return colours


def _stated_bands(page: TiffPage) -> int:
    return 3 if page.photometric == PHOTOMETRIC.RGB else 1
