"""The one image reader, so that checking, training and predicting see the same pixels."""

import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ..utils.errors import UserError

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
MAX_PIXELS = 150_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "GIF", "AVIF")
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(source: str | Path | Image.Image) -> np.ndarray:
    """The upright picture as a writable (H, W, 3) uint8 RGB array. Transparent parts are white."""
    with _opened(source) as image:
        turn = _TO_UPRIGHT.get(_orientation(image))
        rgb = _to_rgb(image)
        return np.array(rgb if turn is None else rgb.transpose(turn))


def read_header(path: str | Path) -> tuple[int, int, int]:
    """Upright width, upright height and EXIF orientation (1 to 8), without decoding any pixel."""
    with _opened(path) as image:
        orientation = _orientation(image)
        width, height = image.size[::-1] if orientation >= 5 else image.size
        return width, height, orientation


@contextmanager
def _opened(source: str | Path | Image.Image) -> Iterator[Image.Image]:
    """Opens within the pixel limit, and names the file in whatever the decoder raises."""
    name = (getattr(source, "filename", "") or "The image") if isinstance(source, Image.Image) else source
    try:
        with ExitStack() as stack:
            image = (
                source if isinstance(source, Image.Image) else stack.enter_context(Image.open(source, "r", _FORMATS))
            )
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError:
        raise UserError(f"{name}: no such image. Check the path.") from None
    except Image.DecompressionBombError:
        raise UserError(f"{name}: more than the limit of {MAX_PIXELS:,} pixels. Shrink it or cut it up.") from None
    except UnidentifiedImageError:
        raise UserError(f"{name}: not an image in a known format. Save it as JPEG or PNG.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UserError(f"{name}: cannot be read ({error}). Replace or remove it.") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    try:  # The base class reads the header only; PNG's override would decode the whole file.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # Viewers ignore a broken EXIF block, so the labeller's did.
        return 1
    return orientation if orientation in _TO_UPRIGHT else 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Deep gray, which Pillow's own conversion would clip to white.
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values lie outside 0 to {white}")
        image = Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
