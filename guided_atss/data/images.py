"""The one image reader, so that checking, training and predicting see the same pixels."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
import pillow_avif  # noqa: F401  Many builds of Pillow, conda-forge's among them, have no AVIF of their own.
import pillow_heif
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from ..utils.errors import UserError
from . import tiff
from .pixel_rules import CONTENT, over_white, scale_full_range, scale_to_content

IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}
MAX_PIXELS = 150_000_000

ImageSource = str | Path | bytes | BinaryIO | Image.Image

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "GIF", "AVIF", "HEIF", "JPEG2000")
_STRIP_PIXELS = 2_100_000  # Pillow makes an array by way of two more copies, so a large photo goes in strips
_END_OF_JPEG = b"\xff\xd9"
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener()


def read_image(source: ImageSource, pixel_rule: str = CONTENT, reduction: int = 1) -> np.ndarray:
    """The upright picture as a writable (H, W, 3) uint8 RGB array. Transparent parts are white.

    ``pixel_rule`` decides what becomes of deep values and of a fourth band. A model needs its checkpoint's.
    A JPEG file's sides are divided by ``reduction``, 1, 2, 4 or 8, as it is decoded. Other formats ignore that.
    """
    with _naming(source):
        if isinstance(source, Image.Image) and not _is_unread_file(source):
            _check_size(*source.size)
            turn = 1 if source.format == "TIFF" else _orientation(source)  # Pillow turns a TIFF as it decodes it
            return _upright(_to_rgb(source, pixel_rule), turn)
        with _opened(source) as file:
            return _upright(*_decode(file, pixel_rule, reduction))


def read_header(path: str | Path | bytes) -> tuple[int, int, int]:
    """Upright width, upright height and EXIF orientation (1 to 8), without decoding any pixel."""
    with _naming(path), _opened(path) as file:
        if (page := tiff.first_page(file)) is not None:
            size, orientation = (page.imagewidth, page.imagelength), _page_orientation(page)
        else:
            image = Image.open(file, formats=_FORMATS)
            size, orientation = image.size, _orientation(image)
        _check_size(*size)
        width, height = size[::-1] if orientation >= 5 else size
        return width, height, orientation


def count_pages(path: str | Path) -> int:
    """The pages or animation frames in a file, of which ``read_image`` gives the first."""
    with _naming(path), open(path, "rb") as file:
        if (page := tiff.first_page(file)) is not None:
            return tiff.count_pages(page)
        image = Image.open(file, formats=_FORMATS)
        return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a JPEG's others are previews and maps


def resize_scale(height: int, width: int, size: int, max_size: int) -> float:
    """The factor that brings the shorter side to ``size``, unless the longer would pass ``max_size``."""
    return min(size / min(height, width), max_size / max(height, width))


def input_size(height: int, width: int, size: int, max_size: int) -> tuple[int, int]:
    """The height and width after ``resize_scale``."""
    scale = resize_scale(height, width, size, max_size)
    return max(1, int(height * scale + 0.5)), max(1, int(width * scale + 0.5))


def _decode(file: BinaryIO, pixel_rule: str, reduction: int) -> tuple[Image.Image, int]:
    """The picture in RGB, and the orientation that is still to be applied."""
    if (page := tiff.first_page(file)) is not None:
        _check_size(page.imagewidth, page.imagelength)
        if pixel_rule == CONTENT and tiff.holds_sensor_data(page):
            return _from_bands(tiff.read_bands(page)), _page_orientation(page)
        return _to_rgb(Image.open(file, formats=_FORMATS), pixel_rule), 1
    image = Image.open(file, formats=_FORMATS)
    _check_size(*image.size)
    orientation = _orientation(image)
    if pixel_rule == CONTENT and _has_deep_colour(image):
        return _decode_deep_colour(_content(file)), orientation
    if reduction > 1 and image.format in ("JPEG", "MPO"):
        image.draft(None, (image.width // reduction, image.height // reduction))
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO") or (whole := _without_end_marker(_content(file))) is None:
            raise
        return _to_rgb(whole, pixel_rule), orientation
    return _to_rgb(image, pixel_rule), orientation


def _without_end_marker(content: bytes) -> Image.Image | None:
    """A JPEG that lacks nothing else. Were pixels missing, the decoder would make them from the bytes that follow."""
    if content.endswith(bytes(64)):  # space that was set aside and never written
        return None
    content = content.removesuffix(b"\xff")
    one, other = (Image.open(io.BytesIO(content + filler + _END_OF_JPEG)) for filler in (b"", b"\xaa" * 256))
    return one if one.tobytes() == other.tobytes() else None


def _has_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Pillow would keep only the upper 8 bits of these."""
    if image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "PPM") or not image.tile:
        return False
    layout = str(image.tile[0].args)
    return ";16" in layout or "65535" in layout


def _decode_deep_colour(content: bytes) -> Image.Image:
    bands = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if bands is None:
        raise ValueError("it is damaged or cut short")
    colours = scale_to_content(bands[..., 2::-1])
    return _from_bands(over_white(colours, bands[..., 3]) if bands.shape[2] == 4 else colours)


def _from_bands(bands: np.ndarray) -> Image.Image:
    return Image.fromarray(bands) if bands.shape[2] == 3 else Image.fromarray(bands[..., 0]).convert("RGB")


def _to_rgb(image: Image.Image, pixel_rule: str) -> Image.Image:
    image.load()
    if image.mode[0] in "IF":  # Deep gray, which Pillow's own conversion would clip to white.
        scale = scale_to_content if pixel_rule == CONTENT else scale_full_range
        image = Image.fromarray(scale(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright(image: Image.Image, orientation: int) -> np.ndarray:
    if orientation != 1:
        image = image.transpose(_TO_UPRIGHT[orientation])
    width, height = image.size
    if width * height <= _STRIP_PIXELS:
        return np.array(image)
    pixels, rows = np.empty((height, width, 3), np.uint8), max(1, _STRIP_PIXELS // width)
    for top in range(0, height, rows):
        pixels[top : top + rows] = np.asarray(image.crop((0, top, width, min(top + rows, height))))
    return pixels


def _orientation(image: Image.Image) -> int:
    try:  # The base class reads the header only; PNG's override would decode the whole file.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # Viewers ignore a broken EXIF block, so the labeller's did.
        return 1
    return orientation if orientation in _TO_UPRIGHT else 1


def _page_orientation(page: tiff.TiffPage) -> int:
    orientation = page.tags.valueof("Orientation")
    return int(orientation) if orientation in _TO_UPRIGHT else 1


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _is_unread_file(image: Image.Image) -> bool:
    """``Image.open(path)`` as it came, in a format of which Pillow may decode less than the file holds."""
    untouched = getattr(image, "tile", None) and getattr(image, "filename", None) and image.tell() == 0
    return bool(untouched) and image.format in ("PNG", "PPM", "TIFF")


def _opened(source: ImageSource) -> BinaryIO:
    """Pillow gets an open file: given a path, it maps an uncompressed TIFF into memory and scrambles a turned one."""
    if isinstance(source, Image.Image):
        source = str(vars(source)["filename"])
    if isinstance(source, str | Path):
        return open(source, "rb")
    return io.BytesIO(source if isinstance(source, bytes) else source.read())


def _content(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read()


@contextmanager
def _naming(source: ImageSource) -> Iterator[None]:
    """Names the file in whatever a decoder raises."""
    name = source if isinstance(source, str | Path) else getattr(source, "filename", "") or "The image"
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{name}: no such image. Check the path.") from None
    except IsADirectoryError:
        raise UserError(f"{name}: a folder, where one image is needed. Give the images in it.") from None
    except Image.DecompressionBombError:
        raise UserError(f"{name}: more than the limit of {MAX_PIXELS:,} pixels. Shrink it or cut it up.") from None
    except UnidentifiedImageError:
        raise UserError(f"{name}: not an image in a known format. Save it as JPEG or PNG.") from None
    except MemoryError:
        raise UserError(f"{name}: there is not enough memory to read it. Shrink it or cut it up.") from None
    except Exception as error:  # on a damaged file, the decoders raise nearly anything
        raise UserError(f"{name}: cannot be read ({str(error).strip()}). Replace or remove it.") from None
