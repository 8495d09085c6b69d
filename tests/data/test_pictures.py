"""Each file must come out as a person sees it. References are made from the source pixels."""

import numpy as np
import pytest
from PIL import ExifTags, Image

import revgen
from tests.data.folders import linear_profile, noise, ramps, save

RGB, GREY = noise(), noise(1, (6, 10))
JPEG_ERROR = 3  # mean levels, for smooth pixels at quality 95
STORED_AS = {  # the EXIF standard's table, from the upright picture to the stored one
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def seen(**options):
    """The first image of the folder, as (H, W, 3) or (H, W)."""
    return revgen.read_images("pics", **options).images[0].transpose(1, 2, 0).squeeze().astype(int)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.PNG", {}),
        ("a.bmp", {}),
        ("a.tga", {}),
        ("a.ppm", {}),
        ("a.tif", {}),
        ("a.tiff", {"compression": "tiff_lzw"}),
        ("a.webp", {"lossless": True}),
        ("a.jpg", {"format": "PNG"}),
        ("a.dat", {"format": "PNG"}),
        ("a", {"format": "BMP"}),
    ],
)
def test_lossless_files_are_exact_whatever_their_name(name, options):
    save(name, RGB, **options)
    assert np.array_equal(seen(), RGB)


@pytest.mark.parametrize(
    ("name", "options"), [("a.JPG", {}), ("a.jpeg", {"progressive": True}), ("a.webp", {})]
)
def test_lossy_files_are_close(name, options):
    save(name, ramps(40, 48), quality=95, **options)
    assert abs(seen() - ramps(40, 48)).mean() < JPEG_ERROR


def test_cmyk_is_ink():
    inks = np.dstack([255 - ramps(40, 48), np.zeros((40, 48), np.uint8)])
    save("a.jpg", Image.frombytes("CMYK", (48, 40), inks.tobytes()), quality=95)
    assert abs(seen() - ramps(40, 48)).mean() < JPEG_ERROR


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_pictures_are_upright(name, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    save(
        name,
        STORED_AS[orientation](ramps(40, 48)),
        exif=exif,
        **{"quality": 95} if "j" in name else {},
    )
    assert abs(seen() - ramps(40, 48)).mean() < JPEG_ERROR


@pytest.mark.parametrize("options", [{"exif": b"Exif\0\0nonsense"}, {"icc_profile": b"nonsense"}])
def test_damaged_tags_do_not_lose_the_picture(options):
    save("a.png", RGB, **options)
    assert np.array_equal(seen(), RGB)


@pytest.mark.parametrize(("space", "stored"), [("RGB ", RGB), ("GRAY", GREY)])
def test_an_embedded_profile_is_converted_to_srgb(space, stored):
    stored = stored // 2 + 64  # Near black, sRGB is too steep for an 8-bit table.
    save("a.png", stored, icc_profile=linear_profile(space))
    expected = 255 * (1.055 * (stored / 255) ** (1 / 2.4) - 0.055)
    assert abs(seen() - (expected[..., ::-1] if stored.ndim == 3 else expected)).max() < 1.5


@pytest.mark.parametrize("colour", [RGB, GREY])
def test_transparency_is_blended_with_white(colour):
    alpha = noise(2, (6, 10, 1))
    save("a.png", np.dstack([colour, alpha]))
    expected = 255 - (255 - np.atleast_3d(colour)) * (alpha / 255)
    assert abs(seen() - expected.squeeze()).max() <= 1


def test_hidden_colours_do_not_bleed_when_a_picture_is_shrunk():
    pixels = np.full((45, 45, 4), 255, np.uint8)
    pixels[::2] = (255, 0, 0, 0)
    save("a.png", pixels)
    assert (seen(size=10) == 255).all()


def test_a_palette_is_looked_up_in_the_first_frame_with_its_clear_colour():
    palette, frame = noise(3, (256, 3)), Image.fromarray(GREY)
    frame.putpalette(palette.tobytes())
    later = [Image.fromarray(RGB)]
    save("a.gif", frame, save_all=True, append_images=later, transparency=int(GREY[0, 0]))
    palette[GREY[0, 0]] = 255
    assert np.array_equal(seen(), palette[GREY])


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.pgm", GREY.astype(np.uint16) * 257),
        ("a.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("a.tif", GREY / np.float32(255)),
    ],
)
def test_deep_values_are_scaled_and_not_clipped(name, stored):
    save(name, stored)
    assert np.array_equal(seen(), GREY)


def test_one_bit_is_black_or_white():
    save("a.png", GREY > 128)
    assert np.array_equal(seen(), 255 * (GREY > 128))


def test_12_bit_data_is_scaled_alike_in_every_file(caplog):
    for name, levels in ("a.png", GREY), ("dim.png", GREY // 32):
        save(name, np.rint(levels * (4095 / 255)).astype(np.uint16))
    assert np.array_equal(revgen.read_images("pics").images[:, 0], [GREY, GREY // 32])
    assert "12-bit" in caplog.text

    caplog.clear()
    save("full.png", GREY.astype(np.uint16) * 257)
    assert abs(seen() - GREY / 16).max() < 0.6
    assert "nearly black" in caplog.text


@pytest.mark.parametrize(("scale", "message"), [(3, r"from 0 to \d+"), (np.nan, "nan")])
def test_floats_without_a_known_white_are_refused_with_their_range(scale, message):
    save("a.tif", np.float32(scale) * (GREY - GREY.min()))
    with pytest.raises(revgen.RevgenError, match=rf"a\.tif.*float values.*{message}.*0\.\.1"):
        seen()


def test_very_dark_images_get_a_remark(caplog):
    save("a.png", RGB // 16)
    seen()
    assert "very dark" in caplog.text


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize(("height", "width"), [(400, 1200), (630, 210), (10, 30)])
def test_a_picture_is_scaled_to_cover_and_cropped_to_its_centre(name, height, width):
    save(name, ramps(height, width), quality=95, subsampling=0)
    expected = ramps(60, 20)[20:40] if height > width else ramps(20, 60)[:, 20:40]
    assert abs(seen(size=20) - expected).mean() < JPEG_ERROR


def test_fine_detail_is_averaged_and_not_aliased():
    save("a.png", (np.indices((64, 64)).sum(0) % 2 * 254).astype(np.uint8))
    assert abs(seen(size=8) - 127).max() <= 2


def test_enlarged_pixel_art_is_named_and_recovered_exactly(caplog):
    art = noise(4, (12, 12, 3))
    save("a.png", art.repeat(5, 0).repeat(5, 1))
    seen()
    assert "enlarged 5 times" in caplog.text
    assert "data.size=12" in caplog.text
    caplog.clear()
    assert np.array_equal(seen(size=12), art)
    assert not caplog.text


def test_channels_follow_the_images_unless_set():
    save("a.png", np.dstack([GREY] * 3))
    save("b.webp", np.dstack([ramps(6, 10)[..., 0]] * 3))
    assert np.array_equal(seen(), GREY)
    assert np.array_equal(seen(channels=3), np.dstack([GREY] * 3))
    save("c.png", RGB)
    assert np.array_equal(revgen.read_images("pics").images[2], RGB.transpose(2, 0, 1))
    luma = revgen.read_images("pics", channels=1).images[2, 0]
    assert abs(luma - RGB @ [0.299, 0.587, 0.114]).max() < 0.51


@pytest.mark.parametrize(("size", "expected"), [(None, (32, 32)), (5, (5, 5)), ([4, 9], (4, 9))])
def test_mixed_sizes_are_brought_to_one(size, expected):
    save("a.png")
    save("b.jpg", ramps(300, 200))
    assert revgen.read_images("pics", size=size).images.shape == (2, 3, *expected)
