"""From an image to the bytes of the model's input, and from those to its floats."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line
from gaudi_vision.data.decoding import Encoded

Pixels = NDArray[np.uint8]
"""`[height, width, 3]`."""

_AREAS = (0.08, 1.0)
_ASPECTS = (3 / 4, 4 / 3)
_TRIES = 10
_TRIAL_SIZES = ((90, 130), (131, 77), (20, 20))


class Framing:
    """What an image processor does, split into geometry for the host and arithmetic for the device.

    Processors have many settings, so this learns both by trying it on a few images.
    """

    def __init__(self, processor: Any, side: int | None = None) -> None:
        """With `side`, the processor is changed to make squares of that size."""
        self.processor, self.side = processor, side
        self._resample = getattr(processor, "resample", None)
        _crop_to_one_size(processor)
        name = type(processor).__name__.removesuffix("Pil")
        rng = np.random.default_rng(0)
        trials = [Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)) for size in _TRIAL_SIZES]
        try:
            if side is not None:
                _scale_sizes(processor, self._process(trials[0]).shape[:2], side)
            expected = [self._process(image) for image in trials]
            black, white, red = (self._process(Image.new("RGB", (64, 64), each)) for each in ("black", "white", "red"))
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{name} fails on an RGB image: {first_line(error)}. Check its settings.") from error
        height, width, _ = black.shape
        self.size: tuple[int, int] = width, height
        if side is not None and self.size != (side, side):
            raise UserError(f"{name} makes images of {width} x {height}, and cannot be set to --image_size {side}.")
        middle = height // 2, width // 2
        self.offset = black[middle].astype(np.float32)
        self.scale = (white[middle] - self.offset) / np.float32(255)
        self.is_bgr = bool(red[middle][0] == black[middle][0])
        """Whether the model takes blue first. `Pixels` are always RGB."""
        ways = (self._resize, self._process_geometry, self._undo_arithmetic)  # the cheapest first
        frame = next((way for way in ways if all(map(partial(self._agrees, way), trials, expected))), None)
        if frame is None:
            raise UserError(
                f"{name} does not bring all images to one size, or does more than resize, crop and normalise. "
                "Give it a size with a height and a width, or name another with --image_processor_name."
            )
        self._frame = frame

    def whole(self, image: Encoded, exact: bool) -> Pixels:
        """As the processor frames it. Unless `exact`, a large JPEG is decoded at a reduced size."""
        may_reduce = not exact and self._frame == self._resize
        return self._frame(image.decode(self._scale_for(*image.size) if may_reduce else 1.0))

    def augmented(self, image: Encoded, rng: np.random.Generator) -> Pixels:
        """A random part, cropped and resized in one pass, and mirrored half of the time."""
        left, top, width, height = random_box(*image.size, rng)
        decoded = image.decode(self._scale_for(width, height))
        across, down = decoded.width / image.size[0], decoded.height / image.size[1]
        right, bottom = min((left + width) * across, decoded.width), min((top + height) * down, decoded.height)
        part = decoded.resize(self.size, Image.Resampling.BILINEAR, (left * across, top * down, right, bottom))
        return np.asarray(part.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else part)

    def _scale_for(self, width: int, height: int) -> float:
        return max(self.size[0] / width, self.size[1] / height)

    def _process(self, image: Image.Image, **changes: bool) -> NDArray[Any]:
        values: NDArray[Any] = self.processor(image, return_tensors="np", **changes)["pixel_values"][0]
        return np.moveaxis(values, 0, -1)

    def _resize(self, image: Image.Image) -> Pixels:
        return np.asarray(image.resize(self.size, self._resample))

    def _process_geometry(self, image: Image.Image) -> Pixels:
        return self._as_bytes(self._process(image, do_rescale=False, do_normalize=False))

    def _undo_arithmetic(self, image: Image.Image) -> Pixels:
        """For a processor that has arithmetic beyond those two switches."""
        return self._as_bytes(np.rint((self._process(image) - self.offset) / self.scale))

    def _as_bytes(self, values: NDArray[Any]) -> Pixels:
        return np.ascontiguousarray((values[..., ::-1] if self.is_bgr else values).clip(0, 255), np.uint8)

    def _agrees(self, frame: Callable[[Image.Image], Pixels], image: Image.Image, expected: NDArray[Any]) -> bool:
        """Whether the host's part and then the device's give what the processor does."""
        if expected.shape != (self.size[1], self.size[0], 3):
            return False
        found = Normalize(self)(torch.tensor(frame(image)[None]))[0].permute(1, 2, 0)
        return np.allclose(found.numpy(), expected, atol=1e-4)


def _scale_sizes(processor: Any, made: tuple[int, ...], side: int) -> None:
    """From the height and width that it `made`. A crop keeps its share of the image."""
    if getattr(processor, "crop_pct", 1) is None:  # ConvNeXt's for 384 pixels, which crops nothing
        processor.crop_pct = 1.0
    for name in ("size", "crop_size", "pad_size"):
        if size := getattr(processor, name, None):
            lengths = {key: length for key, length in dict(size).items() if length}
            scaled = {key: round(length * side / made["width" in key]) for key, length in lengths.items()}
            setattr(processor, name, type(size)(**scaled))


def _crop_to_one_size(processor: Any) -> None:
    """A processor that sets only the shorter side gets the centre crop that optimum-habana's script gave it."""
    size = getattr(processor, "size", None) or {}
    edge = size.get("shortest_edge") if not size.get("longest_edge") else None
    if edge and not getattr(processor, "do_center_crop", None) and not hasattr(processor, "crop_pct"):
        notice(f"The image processor sets only the shorter side, so the central {edge} by {edge} pixels are used.")
        processor.do_center_crop, processor.crop_size = True, type(size)(height=edge, width=edge)


def random_box(width: int, height: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
    """Left, top, width and height, with the distribution of torchvision's `RandomResizedCrop`."""
    for _ in range(_TRIES):
        area = width * height * rng.uniform(*_AREAS)
        aspect = math.exp(rng.uniform(math.log(_ASPECTS[0]), math.log(_ASPECTS[1])))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            return int(rng.integers(width - across + 1)), int(rng.integers(height - down + 1)), across, down
    across, down = min(width, round(height * _ASPECTS[1])), min(height, round(width / _ASPECTS[0]))
    return (width - across) // 2, (height - down) // 2, across, down


class Normalize(nn.Module):
    """From bytes `[examples, height, width, 3]` to the model's `pixel_values`."""

    scale: Tensor
    offset: Tensor

    def __init__(self, framing: Framing) -> None:
        super().__init__()
        self.is_bgr = framing.is_bgr
        for name in ("scale", "offset"):
            self.register_buffer(name, torch.tensor(getattr(framing, name)).float().view(3, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        channels = pixels.permute(0, 3, 1, 2).float()
        return torch.addcmul(self.offset, channels.flip(1) if self.is_bgr else channels, self.scale)
