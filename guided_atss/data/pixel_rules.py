"""From the values in a file to 8-bit RGB. A checkpoint names its rule, so a model always sees pixels as it trained."""

import cv2
import numpy as np

CONTENT = "content"  # deep values are stretched to show what is in them, and a band of data is not transparency
FULL_RANGE = "full_range"  # 65535, or 1.0, is white, and any fourth band is transparency
PIXEL_RULES = (CONTENT, FULL_RANGE)

MIN_OPAQUE_SHARE = 0.25


def scale_full_range(values: np.ndarray) -> np.ndarray:
    white = _nominal_white(values)
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values lie outside 0 to {white}")
    return (values * np.float32(255 / white)).round().astype(np.uint8)


def scale_to_content(values: np.ndarray, no_data: float | None = None) -> np.ndarray:
    """Bytes from ``(H, W)`` or ``(H, W, 3)`` values. All bands share one scale, and missing values are black."""
    if values.dtype == np.uint8:
        return values
    nominal_white = _nominal_white(values)
    with np.errstate(over="ignore"):
        levels = values.astype(np.float32, order="C")
        missing = ~np.isfinite(levels)
        if no_data is not None:
            missing |= levels == np.float32(no_data)
    if missing.all():
        return np.zeros(values.shape, np.uint8)
    levels[missing] = levels.min(where=~missing, initial=np.inf)

    black, white = _content_range(levels)
    within_scale = black >= 0 and white <= nominal_white
    if black == white or (within_scale and white - black >= nominal_white / 2):  # blank, or an ordinary photo
        black, white = 0, nominal_white
    np.clip(levels, black, white, out=levels)
    levels -= black
    levels *= 255 / (white - black)
    levels[missing] = 0
    return levels.round(out=levels).astype(np.uint8)


def is_transparency(band: np.ndarray) -> bool:
    """Programs mark a TIFF's fourth band as alpha whatever it holds. In a real one, much of what shows is opaque."""
    return bool(np.count_nonzero(band == _opaque(band)) > MIN_OPAQUE_SHARE * np.count_nonzero(band))


def over_white(colours: np.ndarray, alpha: np.ndarray, premultiplied: bool = False) -> np.ndarray:
    """``(H, W, C)`` bytes with an ``(H, W)`` alpha band of any depth, laid over a white ground."""
    opacity = alpha[..., None] / np.float32(_opaque(alpha))
    blended = (colours if premultiplied else colours * opacity) + 255 * (1 - opacity)
    return blended.round().clip(0, 255).astype(np.uint8)


def _content_range(levels: np.ndarray) -> tuple[float, float]:
    """The darkest and the brightest value, where dead pixels and an empty border have no say."""
    smooth = cv2.medianBlur(levels, 3)
    if smooth.min() == smooth.max():
        smooth = levels
    black, white = float(smooth.min()), float(smooth.max())
    if black == 0:
        darkest = float(smooth.min(where=smooth > 0, initial=white))
        if darkest < white:
            black = max(0, darkest - (white - darkest))
    return black, white


def _nominal_white(values: np.ndarray) -> int:
    return 1 if values.dtype.kind == "f" else 65535


def _opaque(alpha: np.ndarray) -> int:
    return 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
