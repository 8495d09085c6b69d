"""Each file must come out as a person sees it. References are made from the source pixels."""

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

import revgen
from tests.data.folders import linear_profile, noise, ramps, save
from tests.data.sets import long_text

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
def test_transparency_is_kept_or_on_request_blended_with_white(colour):
    alpha = noise(2, (6, 10, 1))
    save("a.png", np.dstack([colour, alpha]))
    expected = 255 - (255 - np.atleast_3d(colour)) * (alpha / 255)
    assert abs(seen(channels=3) - expected).max() <= 1
    assert np.array_equal(
        seen(), np.dstack([np.broadcast_to(np.atleast_3d(colour), RGB.shape), alpha]) * (alpha > 0)
    )


def test_hidden_colours_do_not_bleed_when_a_picture_is_shrunk():
    pixels = np.full((45, 45, 4), 255, np.uint8)
    pixels[::2] = (255, 0, 0, 0)
    save("a.png", pixels)
    assert (seen(size=10, channels=3) == 255).all()
    assert (seen(size=10)[..., :3] == 255).all()


def test_alpha_is_kept_only_if_most_pictures_use_it_and_what_it_hides_is_dropped():
    clear, opaque = (np.dstack([RGB, np.full_like(GREY, alpha)]) for alpha in (0, 255))
    for name, pixels in {"a.png": clear, "b.png": opaque, "c.png": RGB}.items():
        save(name, pixels)
    assert (seen() == np.full_like(RGB, 255)).all()
    for name in "d.png", "e.webp":
        save(name, clear)
    found = revgen.read_images("pics")
    assert found.alpha
    assert not found.images[0].any()
    assert np.array_equal(found.images[2].transpose(1, 2, 0), opaque)


def test_avif_keeps_its_alpha():
    pixels = np.dstack([ramps(40, 48), ramps(40, 48)[..., 0]])
    save("a.avif", pixels, quality=100, subsampling="4:4:4")
    assert abs(seen() - pixels).mean() < JPEG_ERROR


def test_a_png_may_hold_megabytes_of_text():
    long_text()
    assert len(revgen.read_images("pics").images) == 12
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_nothing_more(progressive):
    content = save("a.jpg", noise(0, (64, 64, 3)), progressive=progressive).read_bytes()
    save("b.jpg", content[:-2])
    save("c.jpg", content[:-20])
    found = revgen.read_images("pics")
    assert found.files == ["a.jpg", "b.jpg"]
    assert np.array_equal(*found.images)


def test_a_palette_is_looked_up_in_the_first_frame_with_its_clear_colour():
    palette, frame = noise(3, (256, 3)), Image.fromarray(GREY)
    frame.putpalette(palette.tobytes())
    later = [Image.fromarray(RGB)]
    save("a.gif", frame, save_all=True, append_images=later, transparency=int(GREY[0, 0]))
    palette[GREY[0, 0]] = 255
    assert np.array_equal(seen(channels=3), palette[GREY])


def test_one_bit_is_black_or_white():
    save("a.png", GREY > 128)
    assert np.array_equal(seen(), 255 * (GREY > 128))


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


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        (19 * [(64, 64)] + [(64, 63)], (64, 64)),
        (3 * [(32, 256)], (32, 256)),
        (3 * [(1, 256)], (1, 256)),
        (3 * [(300, 400)], (28, 36)),
        ([(100, 400), (110, 440), (50, 200)], (16, 64)),
        (4 * [(300, 400)] + 3 * [(400, 300)], (32, 32)),
        ([(10, 10), (12, 12), (14, 14)], (12, 12)),
    ],
)
def test_the_default_size_is_the_commonest_or_has_the_usual_proportions(sizes, expected):
    for i, size in enumerate(sizes):
        save(f"{i}.bmp", ramps(*size))
    assert revgen.read_images("pics").images.shape[2:] == expected


def test_much_cropping_is_remarked_on_and_padding_keeps_everything(caplog):
    pixels = np.full((4, 16, 3), 7, np.uint8)
    pixels[1:3, 1:-1] = noise(0, (2, 14, 3))
    save("a.png", pixels)
    seen(size=16)
    assert "removes 75% of the average image" in caplog.text
    caplog.clear()
    assert np.array_equal(
        seen(size=16, fit="pad"), np.pad(pixels, ((6, 6), (0, 0), (0, 0)), constant_values=7)
    )
    assert not seen(size=16, fit="pad", channels=4)[:6].any()
    assert not caplog.text
