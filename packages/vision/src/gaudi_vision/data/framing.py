"""From an image to the bytes of the model's input, and from those to its floats."""

import math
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


class Framing:
    """What an image processor does, split into geometry for the host and arithmetic for the device.

    Processors have many settings, so this learns both by trying it on a few images.
    """

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        _crop_to_one_size(processor)
        name = type(processor).__name__.removesuffix("Pil")
        noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 130, 3), np.uint8))
        try:
            wide, tall = self._process(noise), self._process(noise.transpose(Image.Transpose.TRANSPOSE))
            red = self._process(Image.new("RGB", noise.size, "red"))
            black, white, whole = (
                processor(image, return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
                for image in (Image.new("RGB", noise.size, "black"), Image.new("RGB", noise.size, "white"), noise)
            )
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{name} fails on an RGB image: {first_line(error)}. Check its settings.") from error
        height, width, _ = wide.shape
        self.size: tuple[int, int] = width, height
        self.offset = black[height // 2, width // 2].astype(np.float32)
        self.scale = (white[height // 2, width // 2] - self.offset) / np.float32(255)
        keeps_colours = red[height // 2, width // 2].tolist() == [255, 0, 0]
        if (
            wide.shape != tall.shape
            or not keeps_colours
            or not np.allclose(wide * self.scale + self.offset, whole, atol=1e-4)
        ):
            raise UserError(
                f"{name} does not bring all images to one size, or does more than resize, crop and normalise. "
                "Give it a size with a height and a width, or name another with --image_processor_name."
            )
        self._resample = getattr(processor, "resample", None)
        self._only_resizes = np.array_equal(wide, np.asarray(noise.resize(self.size, self._resample)))

    def whole(self, image: Encoded, exact: bool) -> Pixels:
        """As the processor frames it. Unless `exact`, a large JPEG is decoded at a reduced size."""
        if not self._only_resizes:
            return self._process(image.decode())
        scale = 1.0 if exact else self._scale_for(*image.size)
        return np.asarray(image.decode(scale).resize(self.size, self._resample))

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

    def _process(self, image: Image.Image) -> Pixels:
        values = self.processor(image, do_rescale=False, do_normalize=False, return_tensors="np")["pixel_values"]
        return np.asarray(values[0].transpose(1, 2, 0), np.uint8)


def _crop_to_one_size(processor: Any) -> None:
    """A processor that sets only the shorter side gets the centre crop that optimum-habana's script gave it."""
    size = getattr(processor, "size", None) or {}
    edge = size.get("shortest_edge") if not size.get("longest_edge") else None
    if edge and not getattr(processor, "do_center_crop", None) and getattr(processor, "crop_pct", None) is None:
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
        for name in ("scale", "offset"):
            self.register_buffer(name, torch.tensor(getattr(framing, name)).float().view(3, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self.offset, pixels.permute(0, 3, 1, 2).float(), self.scale)
