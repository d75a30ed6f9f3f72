"""Our decoding and resizing against OpenCV's own, which many engines use."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from harness.images import STRETCH, decode, fit, resizing
from tests.support.common import PHOTOS

SIDES = st.integers(1, 70)
METHODS = [(resizing.bilinear, cv2.INTER_LINEAR), (resizing.averaged, cv2.INTER_AREA)]


def noise(*shape, dtype=np.uint8):
    rng = np.random.default_rng(0)
    if dtype == np.float32:
        return rng.random(shape, dtype)
    return rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def assert_resized_alike(pixels, size):
    for ours, theirs in METHODS:
        wanted = np.atleast_3d(cv2.resize(pixels, size, interpolation=theirs))
        found = ours(pixels, size)
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5)  # bytes have to be equal


@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from([1, 3, 4]), st.sampled_from([np.uint8, "f4"]))
def test_any_resizing(height, width, new_height, new_width, channels, dtype):
    assert_resized_alike(
        noise(height, width, channels, dtype=np.dtype(dtype)), (new_width, new_height)
    )


@pytest.mark.parametrize("size", [(512, 512), (256, 256), (128, 64), (416, 320), (608, 608)])
def test_resizing_a_photograph(size):
    assert_resized_alike(decode(PHOTOS / "astronaut.png"), size)


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "webp", "tif", "pnm"])
@pytest.mark.parametrize("channels", [1, 3])
def test_each_format(here, suffix, channels):
    path = here / f"a.{suffix}"
    cv2.imwrite(str(path), noise(21, 35, channels))
    np.testing.assert_array_equal(decode(path), cv2.imread(str(path))[..., ::-1])


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_16_bit_grey(here, name):
    cv2.imwrite(name, noise(21, 35, dtype=np.uint16))
    np.testing.assert_array_equal(decode(here / name), cv2.imread(name))


@pytest.mark.parametrize("mode", ["P", "1", "LA", "RGBA"])
def test_each_kind_of_png(here, mode):
    Image.fromarray(noise(21, 35, 4)).convert(mode).save("a.png")
    np.testing.assert_array_equal(decode(here / "a.png"), cv2.imread("a.png")[..., ::-1])


def test_a_translucent_tiff(here):
    Image.fromarray(noise(21, 35, 4)).save("a.tif")
    np.testing.assert_array_equal(decode(here / "a.tif"), cv2.imread("a.tif")[..., ::-1])


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation(here, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(noise(21, 35, 3)).save("a.jpg", exif=exif)
    np.testing.assert_array_equal(decode(here / "a.jpg"), cv2.imread("a.jpg")[..., ::-1])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_four_bands_keep_their_depth(here, dtype):
    bands = noise(210, 135, 4, dtype=dtype)
    cv2.imwrite("a.tif", bands[..., [2, 1, 0, 3]], [cv2.IMWRITE_TIFF_COMPRESSION, 5])
    wanted = bands / np.float32(65535) if dtype == np.uint16 else bands
    np.testing.assert_array_equal(decode(here / "a.tif", 4), wanted)


def test_grey_from_colour():
    path = PHOTOS / "astronaut.png"
    wanted = cv2.cvtColor(decode(path), cv2.COLOR_RGB2GRAY)
    np.testing.assert_array_equal(fit(path, (1, 512, 512), STRETCH)[0][..., 0], wanted)
