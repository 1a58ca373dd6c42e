"""From image files and a prompt to tokens and pixel values, through the model's own processor."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from sharding.bundle.side_files import SideFiles
from sharding.errors import InputError
from sharding.frontends.tokenizing import load_processor
from sharding.ir.paging import CHUNK_TOKENS
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.encoder_inputs import EncoderInput, PromptImage, patches_input
from sharding.runtime.inputs.chat import Chat
from sharding.runtime.inputs.image_files import as_shown, open_images
from sharding.runtime.inputs.templates import ChatTemplate
from sharding.runtime.inputs.tokenizer import Tokenizer
from sharding.theta.layout import Array

MAX_SCALED_PIXELS = 25_000_000  # of one image, before it is cropped
MAX_PIXEL_VALUES = 160_000_000  # that the tower is given for one prompt


@dataclass(frozen=True)
class WithImages:
    """A text that marks its images' places. Without such marks it becomes a user's message."""

    text: str
    images: Sequence[bytes]


class ImageProcessor:
    """Turns a prompt with images into tokens, and into the inputs of the vision tower."""

    def __init__(self, files: SideFiles, capacity: Capacity, tokenizer: Tokenizer) -> None:
        assert capacity.encoder
        self._capacity, self._encoder, self._tokenizer = capacity, capacity.encoder, tokenizer
        model = files.bundle.manifest.model
        self._first_input, self._lock = model.encoder_inputs[0], threading.Lock()
        self._processor = load_processor(files.paths(), files.location, model.family)
        own = tokenizer.given_template or self._processor.chat_template
        self._processor.chat_template = own or tokenizer.loaded.chat_template
        self.template = ChatTemplate(self._processor, files.location)

    def read(self, prompt: WithImages | Chat, name: str) -> tuple[list[int], list[PromptImage]]:
        if isinstance(prompt, WithImages) and not self._has_marks(prompt.text):
            prompt = Chat.asking(prompt.text, images=prompt.images)
        images = open_images(prompt.images)
        if images:
            self._check_cost([(image.height, image.width) for image in images], name)
        if isinstance(prompt, WithImages):
            made = self._process_text(prompt.text, images, name)
        else:
            made = self._process_chat(prompt, images, name)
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

    def _check_cost(self, sizes: list[tuple[int, int]], name: str) -> None:
        """By what the processor will make of images of these heights and widths."""
        with _failures_explained(name):
            counted = self._processor._get_num_multimodal_tokens(image_sizes=sizes)
        if (tokens := sum(counted.num_image_tokens)) > self._capacity.longest:
            what = f"the images of {name} have {tokens} tokens, which is"
            raise self._capacity.too_long(what, "give fewer or smaller images")
        size = self._processor.image_processor.size
        if (
            size and size.shortest_edge and not size.longest_edge
        ):  # it scales the short edge up before it crops
            for height, width in sizes:
                if size.shortest_edge**2 * max(height, width) > MAX_SCALED_PIXELS * min(height, width):
                    raise InputError(
                        f"the processor would scale an image of {width} x {height} "
                        f"past the limit of {MAX_SCALED_PIXELS:,} pixels",
                        hint="crop it, or pad its short side",
                    )
        if self._encoder.positions:
            values = sum(counted.num_image_patches) * math.prod(map(int, self._first_input.shape))
        elif "image_sizes" not in self._processor.image_processor.model_input_names:
            values = tokens * self._encoder.positions_per_token * int(self._first_input.shape[-1])
        else:  # it pads all to the tallest and the widest
            scaled = [np.multiply(it, min(1, size.longest_edge / max(it))) for it in sizes]
            if np.min(scaled) < 1:
                message = f"the processor would scale an image of {name} to less than one pixel across"
                raise InputError(message, hint="crop it, or pad its short side")
            values = 3 * len(sizes) * int(np.max(scaled, 0).prod())
        if values > MAX_PIXEL_VALUES:
            raise InputError(
                f"the processor would make {values:,} pixel values of the images of {name}, "
                f"past the limit of {MAX_PIXEL_VALUES:,}",
                hint="give fewer or smaller images",
            )

    def _process_text(self, text: str, images: list[Any], name: str) -> Any:
        self._tokenizer.check(text, name, self._capacity)
        with self._lock, _failures_explained(name):
            return self._processor(text=[text], images=[_decoded(images)], return_tensors="np")

    def _process_chat(self, chat: Chat, images: list[Any], name: str) -> Any:
        messages = self.template.shaped(chat)
        self._tokenizer.check(self.template.apply(chat, messages, tokenize=False), name, self._capacity)
        # Only one request at a time holds decoded images.
        with self._lock if images else nullcontext():
            pixels = iter(_decoded(images))
            for message in messages:
                if isinstance(parts := message["content"], list):
                    message["content"] = [
                        it | {"image": next(pixels)} if "image" in it else it for it in parts
                    ]
            return self.template.apply(chat, messages, tokenize=True, return_dict=True, return_tensors="np")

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
                    inputs = {spec.name: np.ascontiguousarray(image[None], np.float32)}
                    yield EncoderInput(inputs, self._encoder.positions)
            elif (grids := made.get("image_grid_thw")) is not None:
                for (_, rows, columns), own in zip(
                    grids, np.split(pixels, grids.prod(1).cumsum()), strict=False
                ):
                    if own.ndim > 2:  # Kimi's come row by row, and not yet token by token
                        yield _by_token(own.reshape(rows, columns, elements), side)
                    else:
                        yield patches_input(own.reshape(rows // side, columns // side, side, side, elements))
            elif (padded := made.get("image_position_ids")) is not None:
                for places, own in zip(padded, pixels, strict=True):
                    columns, rows = places.max(0) + 1
                    yield _by_token(own[: rows * columns].reshape(rows, columns, elements), side)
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


def _by_token(patches: Array, side: int) -> EncoderInput:
    """From [rows, columns, elements] of patches, of which so many on each side make a token."""
    rows, columns, elements = patches.shape
    return patches_input(patches.reshape(rows // side, side, columns // side, side, elements).swapaxes(1, 2))


def _decoded(images: list[Any]) -> list[Any]:
    """In place, so that each original is freed as soon as it is converted."""
    for index in range(len(images)):
        images[index] = as_shown(images[index])
    return images


@contextmanager
def _failures_explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each processor fails in its own way
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(f"the model's processor cannot take {name}: {cause}") from None
