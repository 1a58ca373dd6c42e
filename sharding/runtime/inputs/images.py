"""From image files and a prompt to tokens and pictures, through the model's own processor."""

import io
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from sharding.bundle.side_files import SideFiles
from sharding.errors import InputError
from sharding.frontends.tokenizing import live_processor
from sharding.ir.paging import CHUNK_TOKENS
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.encoder_inputs import EncoderInput, PromptImage, patches_input
from sharding.runtime.inputs.chat import Chat
from sharding.runtime.inputs.tokenizer import check_size
from sharding.theta.layout import Array

MAX_IMAGES, MAX_PIXELS = 64, 100_000_000  # of one prompt
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


@dataclass(frozen=True)
class WithImages:
    """A text that marks its images' places. Without such marks it becomes a user's message."""

    text: str
    images: Sequence[bytes]


def decoded(files: Sequence[bytes]) -> list[Any]:
    """Upright and in RGB, as transformers loads them. Their sizes are read from their headers first."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    if len(files) > MAX_IMAGES:
        raise InputError(f"{len(files)} images are past the limit of {MAX_IMAGES}")
    too_large = InputError(f"the images are past the limit of {MAX_PIXELS:,} pixels", hint="scale them down")
    try:
        with warnings.catch_warnings(action="ignore"):
            opened = [Image.open(io.BytesIO(file), formats=FORMATS) for file in files]
            if sum(image.width * image.height for image in opened) > MAX_PIXELS:
                raise too_large
            return [ImageOps.exif_transpose(image).convert("RGB") for image in opened]
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError) as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"cannot read an image: {cause}", hint=f"give one of {', '.join(FORMATS)}") from None


class ImageProcessor:
    def __init__(self, files: SideFiles, capacity: Capacity) -> None:
        assert capacity.encoder
        self._capacity, self._encoder = capacity, capacity.encoder
        model = files.bundle.manifest.model
        self._first_input, self._lock = model.encoder_inputs[0], threading.Lock()
        self._processor = live_processor(files.paths(), files.location, model.family)

    def read(self, prompt: WithImages | Chat, name: str) -> tuple[list[int], list[PromptImage]]:
        if isinstance(prompt, WithImages) and not self._has_marks(prompt.text):
            prompt = Chat.asking(prompt.text, images=prompt.images)
        check_size("".join(_texts(prompt)), self._capacity, name)
        images = decoded(prompt.images)
        try:
            with self._lock:
                made = self._process(prompt, images)
        except Exception as error:  # processors and templates each fail in their own way
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            raise InputError(f"the model's processor cannot take {name}: {cause}") from None
        tokens, sources = np.array(made["input_ids"][0]), list(self._sources(made)) if images else []
        marked = np.flatnonzero(tokens == self._encoder.image_token) if sources else np.empty(0, int)
        counts = [self._tokens_of(it, len(marked) // len(sources)) for it in sources]
        if sum(counts) != len(marked) or 0 in counts:
            hint = "mark each image's place once, or not at all"
            raise InputError(
                f"{name} has {len(marked)} image tokens, which {len(sources)} images do not fill", hint=hint
            )
        if self._encoder.is_seen_whole and self._capacity.ring and max(counts, default=0) > CHUNK_TOKENS:
            raise InputError(f"an image of over {CHUNK_TOKENS} tokens needs a bundle without `limits.tokens`")
        tokens[marked] *= tokens[marked] < self._capacity.vocabulary  # its embedding is never used
        return tokens.tolist(), list(map(PromptImage, sources, np.split(marked, list(accumulate(counts)))))

    def _has_marks(self, text: str) -> bool:
        marks = (getattr(self._processor, name, None) for name in ("image_token", "boi_token"))
        return any(str(mark) in text for mark in marks if mark)

    def _process(self, prompt: WithImages | Chat, images: list[Any]) -> Any:
        if isinstance(prompt, WithImages):
            return self._processor(text=[prompt.text], images=[images], return_tensors="np")
        waiting = iter(images)
        messages = [
            {
                **it,
                "content": [
                    part | {"image": next(waiting)} if "image" in part else part for part in _parts(it)
                ],
            }
            for it in prompt.messages
        ]
        options = {name: it for name, it in prompt.options().items() if it is not None}
        return self._processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="np", **options
        )

    def _tokens_of(self, source: EncoderInput, even_share: int) -> int:
        return (
            even_share if self._encoder.positions else source.positions // self._encoder.positions_per_token
        )

    def _sources(self, made: Mapping[str, Array]) -> Iterator[EncoderInput]:
        pixels, spec = made["pixel_values"], self._first_input
        side, elements = int(self._encoder.positions_per_token**0.5), int(spec.shape[-1])
        try:
            if self._encoder.positions:
                for image in pixels:
                    if image.shape != spec.shape[1:]:
                        raise ValueError(f"it makes images of {image.shape}, not {spec.shape[1:]}")
                    yield EncoderInput({spec.name: image[None].astype(np.float32)}, self._encoder.positions)
            elif (grids := made.get("image_grid_thw")) is not None:
                for (_, rows, columns), own in zip(
                    grids, np.split(pixels, grids.prod(1).cumsum()), strict=False
                ):
                    yield patches_input(own.reshape(rows // side, columns // side, side, side, elements))
            else:
                for (height, width), image in zip(made["image_sizes"], pixels, strict=True):
                    size = int((elements // len(image)) ** 0.5)
                    shape = (
                        len(image),
                        height // size // side,
                        side,
                        size,
                        width // size // side,
                        side,
                        size,
                    )
                    cut = image[:, :height, :width].reshape(shape).transpose(1, 4, 2, 5, 0, 3, 6)
                    yield patches_input(cut.reshape(*cut.shape[:4], elements))
        except ValueError as error:
            hint = "restore the processor's files that came with the weights"
            raise InputError(f"the processor does not fit the model: {error}", hint=hint) from None


def _parts(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    content = message["content"]
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _texts(prompt: WithImages | Chat) -> list[str]:
    if isinstance(prompt, WithImages):
        return [prompt.text]
    return [part.get("text", "") for message in prompt.messages for part in _parts(message)]
