"""An image is what a viewer shows."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from sharding.runtime.inputs.image_files import as_shown, open_images

WHITE, BLACK = [255] * 3, [0] * 3


def shown(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return np.asarray(as_shown(open_images([file.getvalue()])[0])).tolist()


def row(values, dtype=np.uint8):
    return Image.fromarray(np.array([values], dtype))


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP")])
def test_a_black_drawing_on_nothing_is_seen_on_white(mode, format):
    drawing = row([[0, 0, 0, 255], [0, 0, 0, 0], [0, 0, 0, 51]]).convert(mode)
    assert shown(drawing, format, lossless=True) == [[BLACK, WHITE, [204] * 3]]


@pytest.mark.parametrize(("mode", "format"), [("P", "PNG"), ("P", "GIF"), ("L", "PNG")])
def test_a_transparent_colour_is_seen_as_white(mode, format):
    assert shown(row([0, 9]).convert(mode), format, transparency=0) == [[WHITE, [9] * 3]]


def test_16_bits_are_scaled_and_not_clipped():
    image = row([0, 0x8000, 0xFFFF], np.uint16)
    assert shown(image) == [[BLACK, [128] * 3, WHITE]]
    assert shown(image, transparency=0) == [[WHITE, [128] * 3, WHITE]]


def test_it_is_turned_as_its_exif_data_says():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert shown(row([0, 255]), exif=exif) == [[BLACK], [WHITE]]


def test_a_colour_profile_is_applied_and_a_damaged_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same profile under another name, with its red and blue primaries exchanged.
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    red = row([[255, 0, 0]])
    np.testing.assert_allclose(shown(red, icc_profile=swapped), [[[0, 0, 255]]], atol=1)
    assert shown(red, icc_profile=srgb) == shown(red, icc_profile=b"damaged") == [[[255, 0, 0]]]
