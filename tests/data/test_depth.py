"""Files of measurements keep their type, their values, their bands and their pages."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile

from revgen import RevgenError, read_images
from tests.data.folders import noise, save
from tests.data.test_pictures import STORED_AS

RANDOM = np.random.default_rng(0)
DEEP = RANDOM.integers(1, 2**16, (20, 24, 6), np.uint16)
BANDS = {"photometric": "minisblack", "planarconfig": "contig"}


def tiff(name, array, **options):
    Path("pics").mkdir(exist_ok=True)
    tifffile.imwrite(Path("pics", name), array, **options)


def only_image():
    (image,) = read_images("pics").images
    return image.transpose(1, 2, 0)


@pytest.mark.parametrize("name", ["a.png", "a.pgm", "a.tif"])
def test_16_bit_grey_is_unchanged(name):
    save(name, DEEP[..., 0] // 16)
    assert only_image().dtype == np.uint16
    assert np.array_equal(only_image(), DEEP[..., :1] // 16)


@pytest.mark.parametrize("channels", [3, 4])
def test_16_bit_colour_png_is_unchanged(channels):
    save("a.png", imagecodecs.png_encode(np.ascontiguousarray(DEEP[..., :channels])))
    assert np.array_equal(only_image(), DEEP[..., :channels])
    assert read_images("pics").alpha == (channels == 4)


@pytest.mark.parametrize(
    ("array", "axes", "options"),
    [
        (DEEP, "YXC", BANDS | {"compression": "lzw"}),
        (DEEP, "YXC", {}),
        (DEEP, "CYX", {"photometric": "minisblack", "planarconfig": "separate"}),
        (DEEP, "CYX", {"imagej": True, "metadata": {"axes": "CYX"}}),
        (DEEP[..., :2].astype("u1"), "CYX", {"ome": True, "metadata": {"axes": "CYX"}}),
        (DEEP[..., :4].astype("u1"), "YXC", {"photometric": "rgb", "extrasamples": [0]}),
        (DEEP[..., :4] * (DEEP[..., :4] > 9000), "YXC", {"photometric": "rgb"}),
        (DEEP[..., :3] / np.float32(-7), "YXC", {"photometric": "rgb", "byteorder": ">"}),
        (DEEP[..., :2].astype("i2"), "YXC", BANDS | {"bigtiff": True, "tile": (16, 16)}),
    ],
)
def test_a_tiff_keeps_its_bands_and_its_type(array, axes, options):
    tiff("a.tif", array.transpose(2, 0, 1) if axes == "CYX" else array, **options)
    assert only_image().dtype == array.dtype
    assert np.array_equal(only_image(), array)


@pytest.mark.parametrize("orientation", STORED_AS)
def test_measurements_are_upright(orientation):
    tiff("a.tif", STORED_AS[orientation](DEEP), extratags=[(274, "H", 1, orientation)], **BANDS)
    assert np.array_equal(only_image(), DEEP)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_every_page_is_an_image_and_a_files_pages_stay_on_one_side(dtype):
    stacks = noise(0, (4, 7, 8, 8)).astype(dtype)
    for i, stack in enumerate(stacks):
        with tifffile.TiffWriter(save(f"{i}.tif", b"")) as file:
            file.write(stack, metadata=None)
            file.write(stack[0, ::2, ::2], subfiletype=1, metadata=None)  # a thumbnail
    found = read_images("pics")
    assert np.array_equal(found.images, stacks.reshape(28, 1, 8, 8))
    assert found.files[8] == "1.tif#2"
    assert sorted((np.reshape(found.splits, (4, 7)) == "val").sum(1)) == [0, 0, 0, 7]


def test_a_single_hyperstack_is_split_and_keeps_its_channels():
    stack = RANDOM.integers(0, 4096, (4, 5, 2, 8, 8), np.uint16)
    tiff("a.tif", stack, imagej=True, metadata={"axes": "TZCYX"})
    found = read_images("pics/a.tif")
    assert np.array_equal(found.images, stack.reshape(20, 2, 8, 8))
    assert 0 < found.splits.count("val") < 10


@pytest.mark.parametrize(
    ("value", "options", "cause"),
    [
        (np.nan, {}, "NaN"),
        (9.96921e36, {}, "missing data"),
        (1e20, {}, "missing data"),
        (-9999, {"extratags": [(42113, "s", 0, "-9999")]}, "no-data value"),
    ],
)
def test_missing_values_are_named_with_their_file(value, options, cause):
    tiff("gap.tif", np.float32([[1, value], [2, 3]]), **options)
    with pytest.raises(RevgenError, match=rf"gap\.tif \(it holds .*{cause}"):
        read_images("pics")


def test_8_and_16_bit_pictures_together_lose_no_depth(caplog):
    save("a.png", DEEP[..., 0])
    save("b.png", DEEP[..., 1].astype(np.uint8))
    expected = [DEEP[..., 0], DEEP[..., 1] % 256 * 257]
    assert np.array_equal(read_images("pics").images[:, 0], expected)
    assert "1 of 2 files were converted" in caplog.text


@pytest.mark.parametrize("array", [DEEP, DEEP[..., 0], DEEP[..., 0] / np.float32(3)])
def test_a_preview_beside_measurements_is_skipped_and_named(array):
    for i in range(12):
        tiff(f"{i}.tif", array + i, **BANDS if array.ndim == 3 else {})
    save("preview.png", noise(0, (20, 24, 3)))
    found = read_images("pics")
    assert (found.images.size, found.skipped[0][:11]) == (12 * array.size, "preview.png")


def test_the_files_of_one_ome_set_give_each_plane_once():
    planes = "".join(
        f'<TiffData FirstT="{i}"><UUID FileName="{i}.ome.tif">urn:{i}</UUID></TiffData>'
        for i in range(3)
    )
    sizes = 'SizeX="24" SizeY="20" SizeZ="1" SizeC="1" SizeT="3" DimensionOrder="XYZCT"'
    for i in range(3):
        image = f'<Image><Pixels {sizes} Type="uint16">{planes}</Pixels></Image>'
        text = f'<OME UUID="urn:{i}">{image}</OME>'
        tiff(f"{i}.ome.tif", DEEP[..., i], description=text, metadata=None, ome=False)
    assert np.array_equal(read_images("pics").images[:, 0], DEEP[..., :3].transpose(2, 0, 1))


def test_a_mask_page_is_no_image_and_a_page_that_all_files_share_does_not_join_them():
    for i in range(4):
        with tifffile.TiffWriter(save(f"{i}.tif", b"")) as file:
            for page in *noise(i, (4, 8, 8)), np.zeros((8, 8), np.uint8):
                file.write(page, metadata=None)
            file.write(np.ones((8, 8), bool), subfiletype=4, photometric="mask", metadata=None)
    found = read_images("pics")
    assert (len(found.images), found.splits.count("val")) == (20, 4)


@pytest.mark.parametrize("bands_first", [True, False])
def test_data_channels_says_which_axis_of_an_unmarked_array_holds_the_bands(bands_first):
    cube = RANDOM.random((8, 9, 17), np.float32)
    tiff("a.tif", cube.transpose(2, 0, 1) if bands_first else cube)
    assert np.array_equal(read_images("pics", channels=17).images[0], cube.transpose(2, 0, 1))
