import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile

from harness import BadInput
from harness.images import decode, find_images, fit

RGB = np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8)


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        (RGB[..., 0], RGB[..., [0, 0, 0]]),
        (np.dstack([RGB[..., ::-1], RGB[..., 0]]), RGB),
        (RGB[..., ::-1].astype(np.uint16) * 257, RGB),
    ],
    ids=["grey", "RGBA", "16-bit"],
)
def test_any_png_becomes_rgb(here, stored, wanted):
    cv2.imwrite("a.png", stored)
    np.testing.assert_array_equal(decode(here / "a.png"), wanted)


def test_exif_rotation_is_applied(here):
    jpeg = cv2.imencode(".jpg", RGB)[1].tobytes()
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, 6, 0)
    (here / "a.jpg").write_bytes(
        jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + jpeg[2:]
    )
    assert decode(here / "a.jpg").shape == (40, 20, 3)


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (6000, 8400)])
def test_any_size_fits(here, size):
    cv2.imwrite("a.png", np.full(size, 200, np.uint8))
    pixels, placement = fit(here / "a.png", (3, 32, 64))
    assert pixels.shape == (32, 64, 3)
    assert pixels[placement.offset[::-1]][0] == 200


def test_too_large_is_refused_before_decoding(here):
    png = bytearray(cv2.imencode(".png", RGB)[1])
    png[16:24] = struct.pack(">II", 30_000, 30_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (here / "a.png").write_bytes(png)
    with pytest.raises(BadInput, match="200 megapixels"):
        decode(here / "a.png")


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.npy"])
@pytest.mark.parametrize("data", [b"", b"not a picture"])
def test_unreadable(here, name, data):
    (here / name).write_bytes(data)
    with pytest.raises(BadInput, match=name):
        decode(here / name)


def test_many_channels(here):
    bands = np.random.default_rng(0).random((9, 20, 40), np.float32)
    np.save("a.npy", bands)
    tifffile.imwrite("a.tif", bands, photometric="minisblack")
    for name in ("a.npy", "a.tif"):
        np.testing.assert_array_equal(fit(here / name, (9, 20, 40))[0], bands.transpose(1, 2, 0))
    with pytest.raises(BadInput, match="expected 4 channels"):
        fit(here / "a.npy", (4, 20, 40))


def test_an_rgba_tiff_from_opencv(here):
    alpha = np.full_like(RGB[..., 0], 255)
    cv2.imwrite("a.tif", np.dstack([RGB[..., ::-1], alpha]))
    np.testing.assert_array_equal(fit(here / "a.tif", (3, 20, 40))[0], RGB)
    cv2.imwrite("a.tif", np.dstack([RGB[..., ::-1], RGB[..., 0]]))
    np.testing.assert_array_equal(fit(here / "a.tif", (4, 20, 40))[0], RGB[..., [0, 1, 2, 0]])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\n", "\r\n", " \n\n"])
def test_a_list_of_images(here, encoding, end):
    (here / "data").mkdir()
    paths = [here / "data" / name for name in ("b é.png", "a.png", "c.png")]
    for path in paths:
        path.touch()
    lines = ["data/b é.png", "./a.png", str(paths[2])]
    (here / "data/Train.TXT").write_bytes(end.join(lines).encode(encoding))
    assert [path.resolve() for path in find_images("data/Train.TXT")] == paths
    paths[1].unlink()
    with pytest.raises(BadInput, match=r"line \d: expected an image's path, found './a.png'"):
        find_images("data/Train.TXT")


def test_a_crop_keeps_the_middle(here):
    np.save("a.npy", RGB)
    pixels, placement = fit(here / "a.npy", (3, 20, 20), "crop", aligns_corners=True)
    np.testing.assert_array_equal(pixels, RGB[:, 10:30])
    assert placement.offset == (-10, 0)
