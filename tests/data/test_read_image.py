import cv2
import numpy as np
import pytest
from PIL import Image

from guided_atss.data import images
from guided_atss.data.images import read_header, read_image
from guided_atss.utils.errors import UserError

NOISE = np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_agrees_with_opencv(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(NOISE).save(path := tmp_path / f"a{suffix}", exif=exif, lossless=True, subsampling=0)
    expected = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    assert read_header(path)[:2] == ((40, 60) if orientation > 4 else (60, 40))
    np.testing.assert_allclose(read_image(path), expected.astype(int), atol=2)
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_image(image), read_image(path))


@pytest.mark.parametrize(
    "mode, value, suffix, expected",
    [
        ("L", 90, ".jpg", (90, 90, 90)),
        ("1", 1, ".png", (255, 255, 255)),
        ("P", (10, 200, 30), ".png", (10, 200, 30)),
        ("CMYK", (0, 255, 255, 0), ".jpg", (255, 0, 0)),
        ("RGBA", (10, 200, 30, 255), ".png", (10, 200, 30)),
        ("RGBA", (10, 200, 30, 0), ".png", (255, 255, 255)),
        ("LA", (0, 128), ".png", (127, 127, 127)),
        ("I;16", 100 * 257, ".png", (100, 100, 100)),
        ("I;16B", 100 * 257, ".tif", (100, 100, 100)),
        ("I", 100 * 257, ".pgm", (100, 100, 100)),
        ("F", 0.2, ".tif", (51, 51, 51)),
    ],
)
def test_every_mode_becomes_writable_rgb(tmp_path, mode, value, suffix, expected):
    Image.new(mode, (6, 4), value).save(path := tmp_path / f"a{suffix}")
    pixels = read_image(path)
    assert pixels.shape == (4, 6, 3) and pixels.dtype == np.uint8 and pixels.flags.writeable
    assert (pixels == expected).all()


def test_16_bit_colour(tmp_path):
    cv2.imwrite(path := str(tmp_path / "a.png"), NOISE[..., ::-1].astype(np.uint16) * 257)
    np.testing.assert_array_equal(read_image(path), NOISE)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize("exif", [b"Exif\0\0garbage!", b"Exif\0\0II*\0", b"Exif\0\0II*\0\xff\xff\0\0"])
def test_broken_exif_does_not_cost_the_picture(tmp_path, suffix, exif):
    Image.fromarray(NOISE).save(path := tmp_path / f"a{suffix}", exif=exif, dpi=(72, 72))
    assert read_image(path).shape == NOISE.shape


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".bmp"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_file_is_named(tmp_path, suffix, share):
    Image.fromarray(NOISE).save(path := tmp_path / f"cut{suffix}")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match=f"cut{suffix}"):
        read_image(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"gone\.jpg: no such image"):
        read_image(tmp_path / "gone.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    (path := tmp_path / "huge.pgm").write_text(f"P5 {side} {side} 255 ")
    with pytest.raises(UserError, match=f"huge.pgm: more than the limit of {images.MAX_PIXELS:,} pixels"):
        read_image(path)
