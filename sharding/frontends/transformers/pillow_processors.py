"""Image processors that transformers has only for torchvision, on its Pillow back end."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from PIL.Image import Resampling
from transformers.image_processing_backends import PilBackend
from transformers.image_processing_base import BatchFeature
from transformers.image_utils import SizeDict
from transformers.processing_utils import ImagesKwargs

from sharding.theta.layout import Array

Size = tuple[int, int]  # height and width


class _Images(PilBackend):  # type: ignore[misc]
    do_resize = do_rescale = do_normalize = do_convert_rgb = True
    image_mean = image_std = (0.5, 0.5, 0.5)
    resample: int
    size: Any

    def _on_canvas(self, image: Array, size: Size, canvas: Size) -> Array:
        """Scaled to the size, in the top left corner of a black canvas."""
        scaled = self.resize(image, SizeDict(height=size[0], width=size[1]), self.resample)
        return np.pad(scaled, ((0, 0), (0, canvas[0] - size[0]), (0, canvas[1] - size[1])))

    def _normalized(self, image: Array, dtype: Any) -> Array:
        if self.do_rescale:
            image = (image.astype(np.float32) * np.float32(self.rescale_factor)).astype(dtype)
        if self.do_normalize:
            mean, deviation = (
                np.array(it, dtype).reshape(-1, 1, 1) for it in (self.image_mean, self.image_std)
            )
            image = (image - mean) / deviation
        return image.astype(np.float32)


def _squares(image: Array, side: int) -> Array:
    """[squares, channels, side, side], row by row."""
    channels, height, width = image.shape
    cut = image.reshape(channels, height // side, side, width // side, side)
    return cut.transpose(1, 3, 0, 2, 4).reshape(-1, channels, side, side)


class _KimiSettings(ImagesKwargs, total=False):  # type: ignore[misc, call-arg]
    max_patches: int
    patch_size: int
    merge_size: int


class KimiImages(_Images):
    """An image keeps its size unless it has too many patches, and is padded to whole tokens."""

    valid_kwargs = _KimiSettings
    model_input_names = ["pixel_values", "image_grid_thw"]  # noqa: RUF012
    resample = Resampling.BICUBIC
    size: Any = {"max_height": 512, "max_width": 512}  # noqa: RUF012
    max_patches, patch_size, merge_size = 16384, 14, 2

    def _sizes(self, height: int, width: int) -> tuple[Size, Size]:
        """Of the scaled image, and of its canvas. `size` counts patches."""
        patch, token = self.patch_size, self.patch_size * self.merge_size
        longest, patches = self.size.max_height * patch, max(1, height // patch) * max(1, width // patch)
        scale = min(1, math.sqrt(self.max_patches / patches), longest / max(height, width))
        height, width = (min(max(1, int(it * scale)), longest) for it in (height, width))
        return (height, width), (height + -height % token, width + -width % token)

    def get_number_of_image_patches(self, height: int, width: int, images_kwargs: Any = None) -> int:
        return math.prod(self._sizes(height, width)[1]) // self.patch_size**2

    def _preprocess(self, images: Sequence[Array], *_: Any, **options: Any) -> Any:
        patches, grids = [], []
        for image in images:
            size, canvas = self._sizes(*image.shape[1:])
            pixels = self._normalized(self._on_canvas(image, size, canvas), np.float32)
            patches.append(_squares(pixels, self.patch_size))
            grids.append([1, *(it // self.patch_size for it in canvas)])
        made = {"pixel_values": np.concatenate(patches), "image_grid_thw": np.array(grids)}
        return BatchFeature(made, options.get("return_tensors"))


class _Llama4Settings(ImagesKwargs, total=False):  # type: ignore[misc, call-arg]
    max_patches: int
    resize_to_max_canvas: bool


class Llama4Images(_Images):
    """An image becomes tiles. If those are several, one more shows all of it."""

    valid_kwargs = _Llama4Settings
    resample = Resampling.BILINEAR
    size: Any = {"height": 336, "width": 336}  # noqa: RUF012
    max_patches, resize_to_max_canvas = 16, False

    def _tiling(self, height: int, width: int) -> Size:
        """The fewest tiles that hold the image, or else that shrink it least."""
        side, most = self.size.height, self.max_patches
        scales = {
            (rows, columns): np.float32(min(rows * side / height, columns * side / width))
            for rows in range(1, most + 1)
            for columns in range(1, most // rows + 1)
        }
        holding = [it for it in scales.values() if it >= 1 and not self.resize_to_max_canvas]
        best = min(holding, default=max(scales.values()))
        return min((tiling for tiling, scale in scales.items() if scale == best), key=math.prod)

    def get_number_of_image_patches(self, height: int, width: int, images_kwargs: Any = None) -> int:
        tiles = math.prod(self._tiling(height, width))
        return tiles + (tiles > 1)

    def _fitted(self, height: int, width: int, canvas: Size) -> Size:
        """A small image grows only to one tile."""
        tall, wide = canvas
        if not self.resize_to_max_canvas:
            tall, wide = min(max(height, self.size.height), tall), min(max(width, self.size.height), wide)
        if wide / width < tall / height:
            return max(1, min(int(height * (wide / width)), tall)), wide
        return tall, max(1, min(int(width * (tall / height)), wide))

    def _preprocess(self, images: Sequence[Array], *_: Any, **options: Any) -> Any:
        tiles, tilings, side = [], [self._tiling(*it.shape[1:]) for it in images], self.size.height
        for image, (rows, columns) in zip(images, tilings, strict=True):
            canvas = (rows * side, columns * side)
            views = [self._on_canvas(image, self._fitted(image.shape[1], image.shape[2], canvas), canvas)]
            if rows * columns > 1:
                views.append(self._on_canvas(image, (side, side), (side, side)))
            # The model was trained on pixels that were rounded so.
            tiles += [_squares(self._normalized(it, ml_dtypes.bfloat16), side) for it in views]
        made = {"pixel_values": np.concatenate(tiles), "aspect_ratios": np.array(tilings)}
        return BatchFeature(made, options.get("return_tensors"))
