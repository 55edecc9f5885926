import io

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from guided_atss.data import images
from guided_atss.data.images import count_pages, read_header, read_image
from guided_atss.data.pixel_rules import FULL_RANGE
from guided_atss.utils.errors import UserError

NOISE = np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_agrees_with_opencv(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(NOISE).save(path := tmp_path / f"a{suffix}", exif=exif, lossless=True, subsampling=0)
    Image.fromarray(NOISE).save(as_png := tmp_path / "b.png", exif=exif)  # OpenCV turns WebP only from 4.13 on
    expected = cv2.imdecode(np.fromfile(as_png if suffix == ".webp" else path, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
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


def test_a_large_photo_is_copied_whole(monkeypatch):
    monkeypatch.setattr(images, "_STRIP_PIXELS", 7 * 60)
    np.testing.assert_array_equal(read_image(Image.fromarray(NOISE)), NOISE)


def test_16_bit_colour(tmp_path):
    cv2.imwrite(path := str(tmp_path / "a.png"), NOISE[..., ::-1].astype(np.uint16) * 257)
    np.testing.assert_array_equal(read_image(path), NOISE)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize("exif", [b"Exif\0\0garbage!", b"Exif\0\0II*\0", b"Exif\0\0II*\0\xff\xff\0\0"])
def test_broken_exif_does_not_cost_the_picture(tmp_path, suffix, exif):
    Image.fromarray(NOISE).save(path := tmp_path / f"a{suffix}", exif=exif, dpi=(72, 72))
    assert read_image(path).shape == NOISE.shape


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".bmp", ".tif", ".avif", ".heic"])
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


def thermal(ground=7900, dtype=np.uint16):
    """Noise of 6 either way, and an object that is 100 warmer."""
    values = ground + np.random.default_rng(0).integers(-6, 7, (40, 60))
    values[10:16, 20:26] += 100
    return values.astype(dtype)


def assert_object_is_plain(pixels, contrast=200):
    assert pixels[10:16, 20:26].min() - int(pixels[20:35, 10:50].max()) > contrast


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize(
    "name, ground, dtype",
    [
        ("a.png", 7900, np.uint16),
        ("a.pnm", 7900, np.uint16),
        ("a.tif", 3000, np.uint16),
        ("a.tif", -400, np.int16),
        ("a.tif", 100, np.int32),
        ("a.tif", 290, np.float32),
        ("a.tif", -50, np.float64),
    ],
)
def test_deep_values_keep_their_content(tmp_path, name, ground, dtype, bands):
    values = np.dstack([thermal(ground, dtype)] * bands).squeeze()
    if name == "a.tif":
        tifffile.imwrite(tmp_path / name, values, photometric="rgb" if bands == 3 else None, compression="lzw")
    else:
        cv2.imwrite(str(tmp_path / name), values)
    assert_object_is_plain(read_image(tmp_path / name))
    assert read_header(tmp_path / name) == (60, 40, 1)


def test_dead_pixels_borders_and_missing_values_do_not_hide_the_content(tmp_path):
    path, faulty, bordered, gaps, marked = tmp_path / "a.tif", thermal(), thermal(), *[thermal(dtype="f")] * 2
    faulty[2, 2], faulty[:, 55] = 65535, 0
    bordered[:, :8] = 0
    gaps, marked = np.where(bordered, gaps, np.nan), np.where(bordered, marked, -9999)
    for values, contrast in (faulty, 200), (bordered, 100), (gaps, 200), (marked, 200):
        tifffile.imwrite(path, values, extratags=[("GDAL_NODATA", "s", 0, "-9999")] if values is marked else [])
        assert_object_is_plain(read_image(path), contrast)


@given(st.integers(1, 100), st.integers(0, 30_000), st.integers(0, 2**16))
def test_a_sensors_gain_and_offset_do_not_change_the_picture(gain, offset, seed):
    scene = np.random.default_rng(seed).integers(0, 256, (4, 5))
    scene[0, :3] = 0, 1, 255
    scene = scene.repeat(4, 0).repeat(4, 1)
    pixels = read_image(Image.fromarray((scene * gain + offset).astype(np.uint16)))
    np.testing.assert_array_equal(pixels[..., 0], scene)


def test_the_full_range_rule_reads_as_it_always_has(tmp_path):
    cv2.imwrite(str(tmp_path / "gray.png"), thermal())
    cv2.imwrite(str(tmp_path / "colour.png"), np.dstack([thermal()] * 3))
    Image.new("RGBA", (6, 4), (20, 100, 50, 30)).save(tmp_path / "infrared.tif")
    assert (read_image(tmp_path / "gray.png", FULL_RANGE)[..., 0] == (thermal() / 257).round()).all()
    assert (read_image(tmp_path / "colour.png", FULL_RANGE)[..., 0] == thermal() // 256).all()
    assert (read_image(tmp_path / "infrared.tif", FULL_RANGE) == (227, 237, 231)).all()


@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize(
    "photometric, extras", [("rgb", [2]), ("rgb", [0]), ("rgb", [0, 0]), ("minisblack", [0, 0, 0])]
)
def test_a_band_of_infrared_is_not_transparency(tmp_path, photometric, extras, planes):
    bands = np.dstack([NOISE, NOISE[::-1]])[..., : len(extras) + (3 if photometric == "rgb" else 1)]
    bands = np.moveaxis(bands, -1, 0) if planes == "separate" else bands
    tifffile.imwrite(
        path := tmp_path / "a.tif", bands, photometric=photometric, extrasamples=extras, planarconfig=planes
    )
    np.testing.assert_array_equal(read_image(path), NOISE)


@pytest.mark.parametrize("suffix", [".tif", ".png"])
@pytest.mark.parametrize("white", [np.uint8(255), np.uint16(65535)])
def test_true_transparency_is_blended(tmp_path, suffix, white):
    bgra = np.zeros((9, 9, 4), white.dtype)
    bgra[:3], bgra[3:6, :, 3] = (0, 0, white, white), white // 5
    cv2.imwrite(path := str(tmp_path / f"a{suffix}"), bgra)
    assert read_image(path)[::3, 0].tolist() == [[255, 0, 0], [204, 204, 204], [255, 255, 255]]


def test_a_fourth_band_in_a_file_that_pillow_wrote_or_opened(tmp_path):
    Image.new("RGBA", (6, 4), (20, 100, 50, 30)).save(path := tmp_path / "a.tif")
    with Image.open(path) as opened:
        for source in path, opened, path.read_bytes(), io.BytesIO(path.read_bytes()):
            assert (read_image(source) == (20, 100, 50)).all()


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "CMYK", "I;16"])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_turned_tiff_is_upright_in_every_mode(tmp_path, mode, compression):
    image = Image.fromarray(NOISE[..., 0]).convert(mode)
    image.save(plain := tmp_path / "plain.tif")
    image.save(turned := tmp_path / "turned.tif", tiffinfo={0x0112: 6}, compression=compression)
    assert read_header(turned) == (40, 60, 6)
    np.testing.assert_array_equal(read_image(turned), np.rot90(read_image(plain), -1))


@pytest.mark.parametrize("suffix", [".avif", ".heic"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_phone_formats_are_read_upright(tmp_path, suffix, orientation):
    image = Image.fromarray(NOISE[:2, :3]).resize((96, 64))
    image.getexif()[0x0112] = orientation
    image.save(path := tmp_path / f"a{suffix}", exif=image.getexif().tobytes(), quality=95)
    expected = ImageOps.exif_transpose(image)
    assert read_header(path)[:2] == expected.size
    assert np.abs(read_image(path) - np.array(expected, int)).mean() < 4


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(options):
    Image.fromarray(NOISE).save(file := io.BytesIO(), "JPEG", **options)
    whole = file.getvalue()
    for lacking in 1, 2:
        np.testing.assert_array_equal(read_image(whole[:-lacking]), read_image(whole))
    for damaged in whole[:-40], whole[:-200], whole[:-200] + bytes(200):
        with pytest.raises(UserError, match="cannot be read"):
            read_image(damaged)


def test_pages_are_counted_and_a_preview_is_not_taken_for_the_photo(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        for kind in 0, 1, 0:  # the second is an overview
            file.write(NOISE, subfiletype=kind)
    assert count_pages(path) == 2
    tifffile.imwrite(raw := tmp_path / "a.dng", NOISE, subfiletype=1)
    with pytest.raises(UserError, match="a raw photo"):
        read_image(raw)
