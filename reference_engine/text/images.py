"""From the images of a request to a tower's inputs, and to their places among the prompt's tokens."""

import base64
import io
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnlib import InvalidInputError, UnsupportedError
from attnlib.reference_engine import validation
from attnlib.reference_engine.config import ImageSettings

MAX_BYTES = 10 * 2**20
MAX_PIXELS = 2**25
MAX_TOKENS = 2**14
"""Of one image. Memory is set aside for a tower to read so many."""
_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Image:
    start: int
    end: int
    """The tokens of the prompt that stand for it."""
    digest: bytes
    pixels: Tensor
    patches: Tensor | None
    """For Qwen, `[1, 3]`: the frames, rows and columns of its patches."""
    grid: tuple[int, int] | None
    """The rows and columns of its tokens, where RoPE counts those."""


class ImageReader:
    """Any thread may call it. The processor is loaded for the first image, so that text needs no files of it."""

    def __init__(
        self, config: Any, processor: Callable[[], Any], settings: ImageSettings, dtype: torch.dtype, max_model_len: int
    ) -> None:
        self._config, self._load, self._settings = config, processor, settings
        self._dtype, self._max_model_len = dtype, max_model_len

    def marked(self, text: str, tokenizer: Any) -> str:
        """The text with one image token for each image. Gemma's template writes only the token before that."""
        if self._config.model_type != "gemma3":
            return text
        ids = [self._config.boi_token_id, self._config.image_token_id, self._config.eoi_token_id]
        begin, image, end = tokenizer.convert_ids_to_tokens(ids)
        return text if image in text else text.replace(begin, f"\n\n{begin}{image}{end}\n\n")

    def place(self, prompt: object, sources: list[object]) -> tuple[list[int], tuple[Image, ...]]:
        """Each image has one image token in the prompt, which is repeated here, or all of its tokens already."""
        if len(sources) > self._settings.limit:
            raise InvalidInputError(
                f"the prompt has {len(sources)} images, and limit_mm_per_prompt allows {self._settings.limit}"
            )
        mark, given = self._config.image_token_id, validation.token_ids("the prompt", prompt)
        runs = [list(run) for _, run in itertools.groupby(given, mark.__eq__)]
        if (places := sum(run[0] == mark for run in runs)) != len(sources):
            raise InvalidInputError(
                f"there are {len(sources)} images, but the prompt has places for {places}; "
                f"each needs the model's image token, {mark}, which its chat template writes"
            )
        tokens, images = list[int](), list[Image]()
        for run in runs:
            if run[0] != mark:
                tokens += run
                continue
            try:
                image = self._read(sources[len(images)], len(tokens))
                if len(run) not in (1, size := image.end - image.start):
                    raise InvalidInputError(f"it takes {size} tokens, but the prompt has {len(run)} in its place")
            except InvalidInputError as error:
                raise InvalidInputError(f"image {len(images)}: {error}") from None
            tokens += [mark] * size
            images.append(image)
        return tokens, tuple(images)

    @cached_property
    def _processor(self) -> Any:
        if find_spec("PIL") is None:
            raise UnsupportedError("images need Pillow: pip install 'attnlib[images]'")
        return self._load()

    def _read(self, source: object, start: int) -> Image:
        processor, picture = self._processor, decode(source)
        if self._config.model_type == "gemma3":
            self._check_size(size := self._config.mm_tokens_per_image, start)
            inputs, grid = processor([picture], do_pan_and_scan=False, return_tensors="pt"), None
        else:
            options = {"size": dict(processor.size) | self._settings.size}
            try:
                patches = processor.get_number_of_image_patches(picture.height, picture.width, options)
            except ValueError as error:  # its sides are too unequal
                raise InvalidInputError(str(error)) from None
            self._check_size(patches // processor.merge_size**2, start)
            inputs = processor([picture], **options, return_tensors="pt")
            rows, columns = (inputs["image_grid_thw"][0, 1:] // processor.merge_size).tolist()
            size, grid = rows * columns, (rows, columns)
        digest = sha256(b"%d:%d:" % picture.size + picture.tobytes()).digest()
        pixels = inputs["pixel_values"].to(self._dtype)
        return Image(start, start + size, digest, pixels, inputs.get("image_grid_thw"), grid)

    def _check_size(self, size: int, start: int) -> None:
        remedy = "; make it smaller, or set max_pixels in mm_processor_kwargs" * (self._config.model_type != "gemma3")
        if start + size >= self._max_model_len:
            raise InvalidInputError(
                f"the prompt is too long: its {size} tokens, after {start}, exceed "
                f"max_model_len={self._max_model_len}{remedy}"
            )
        if size > MAX_TOKENS:
            raise InvalidInputError(f"it takes {size} tokens, and the limit is {MAX_TOKENS}{remedy}")


def decode(source: object) -> Any:
    """An RGB image of Pillow's, from one of those, from an array or from a `data:` URL. Nothing is fetched."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] == (3,):
        source = Image.fromarray(source)
    if not isinstance(source, str | Image.Image):
        validation.refuse("an image", "a PIL image, a uint8 array [height, width, 3] or a data: URL", source)
    try:
        picture = Image.open(io.BytesIO(_data_of(source)), formats=_FORMATS) if isinstance(source, str) else source
        if not 0 < picture.width * picture.height <= MAX_PIXELS:  # only its header has been read
            raise InvalidInputError(f"it has {picture.width} x {picture.height} pixels, and may have 1 to {MAX_PIXELS}")
        return (ImageOps.exif_transpose(picture) if isinstance(source, str) else picture).convert("RGB")
    except InvalidInputError:
        raise
    except Image.DecompressionBombError:
        raise InvalidInputError(f"it has more pixels than the limit of {MAX_PIXELS}") from None
    except UnidentifiedImageError:
        raise InvalidInputError(f"it is damaged, or is not one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each decoder has errors of its own
        raise InvalidInputError(f"it is damaged: {error}") from None


def listed_images(data: object) -> list[object]:
    """The images of vLLM's `multi_modal_data`."""
    if data is None:
        return []
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        validation.refuse("multi_modal_data", '{"image": ...}, with one image or a list', data)
    given = data.get("image")
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _data_of(url: str) -> bytes:
    if not (head := _DATA_URL.match(url)):
        raise InvalidInputError("its URL must start like data:image/png;base64, since the engine fetches nothing")
    if (len(url) - head.end()) // 4 * 3 - url[-2:].count("=") > MAX_BYTES:
        raise InvalidInputError(f"it is larger than the limit of {MAX_BYTES} bytes")
    try:
        return base64.b64decode(url[head.end() :], validate=True)
    except ValueError as error:
        raise InvalidInputError(f"its data is not base64: {error}") from None
