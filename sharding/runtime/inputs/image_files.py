"""From image files to the pixels that a viewer shows."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from sharding.errors import InputError

MAX_IMAGES, MAX_PIXELS = 64, 100_000_000  # of one prompt
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def open_images(files: Sequence[bytes]) -> list[Any]:
    """Pillow's images, of which only the headers are read."""
    from PIL import Image

    if len(files) > MAX_IMAGES:
        raise InputError(f"{len(files)} images are past the limit of {MAX_IMAGES}")
    with _failures_explained():
        images = [Image.open(io.BytesIO(file), formats=FORMATS) for file in files]
        if sum(image.width * image.height for image in images) > MAX_PIXELS:
            raise Image.DecompressionBombError
    return images


def as_shown(image: Any) -> Any:
    """Decoded, upright, in 8-bit sRGB, and on white where it is transparent. `image` is used up."""
    from PIL import Image, ImageOps

    with _failures_explained():
        ImageOps.exif_transpose(image, in_place=True)
        profile = image.info.get("icc_profile")
        if image.mode.startswith("I"):
            image = _in_8_bits(image)
        if not image.has_transparency_data:
            return _in_srgb(image, profile)
        image = image if image.mode in ("RGBA", "LA") else image.convert("RGBA")
        opacity, shown = image.getchannel("A"), _in_srgb(image, profile)
        shown.paste("white", mask=Image.eval(opacity, lambda value: 255 - value))
        return shown


def _in_8_bits(image: Any) -> Any:
    """Pillow's own conversion of 16-bit grey would clip it at 255."""
    from PIL import Image

    values = np.asarray(image)
    grey = Image.fromarray((values >> 8).astype(np.uint8))
    if (transparent := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != transparent))
    return grey


def _in_srgb(image: Any, profile: bytes | None) -> Any:
    from PIL import ImageCms

    mode = {"LA": "L", "L": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    image = image if image.mode == mode else image.convert(mode)
    if profile:
        with suppress(OSError, ImageCms.PyCMSError):  # viewers ignore a profile that they cannot use
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(own):
                return ImageCms.profileToProfile(image, own, ImageCms.createProfile("sRGB"), outputMode="RGB")
    return image if mode == "RGB" else image.convert("RGB")


@contextmanager
def _failures_explained() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Image.DecompressionBombError:
        message = f"the images are past the limit of {MAX_PIXELS:,} pixels"
        raise InputError(message, hint="scale them down") from None
    except Exception as error:  # a damaged file or its EXIF data fails in many ways
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"cannot read an image: {cause}", hint=f"give one of {', '.join(FORMATS)}") from None
