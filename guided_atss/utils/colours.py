"""A class has one colour in every picture."""

import colorsys

Colour = tuple[float, float, float]


def class_colour(index: int) -> Colour:
    """Hues a golden angle apart, which keeps any run of classes distinct."""
    return colorsys.hsv_to_rgb((0.33 + 0.382 * index) % 1, 0.85, 1)
