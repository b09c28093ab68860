"""RandAugment, with the ops and ranges of the published Swin and DeiT recipes. Each grows with the magnitude."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from gaudi_vision.data.framing import Pixels

Op = Callable[[Image.Image, float], Image.Image]
"""Takes a strength from -1 to 1. Its sign is the direction, for the ops that have two."""

_FULL_MAGNITUDE = 10
_MAGNITUDE_DEVIATION = 0.5
_CHANCE = 0.5
_GREY = (128, 128, 128)
_MOST_DEGREES, _MOST_SHEAR, _MOST_SHIFT, _MOST_ENHANCEMENT = 30, 0.3, 0.45, 0.9


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor=_GREY)


def _enhancing(kind: Callable[[Image.Image], ImageEnhance._Enhance]) -> Op:
    return lambda image, strength: kind(image).enhance(1 + _MOST_ENHANCEMENT * strength)


def _lift_shadows(image: Image.Image, strength: float) -> Image.Image:
    return image.point([value + int(110 * abs(strength)) * (value < 128) for value in range(256)] * 3)


OPS: dict[str, Op] = {
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
    "invert": lambda image, _: ImageOps.invert(image),
    "posterize": lambda image, strength: ImageOps.posterize(image, max(1, 4 - int(4 * abs(strength)))),
    "solarize": lambda image, strength: ImageOps.solarize(image, 256 - int(256 * abs(strength))),
    "solarize add": _lift_shadows,
    "colour": _enhancing(ImageEnhance.Color),
    "contrast": _enhancing(ImageEnhance.Contrast),
    "brightness": _enhancing(ImageEnhance.Brightness),
    "sharpness": _enhancing(ImageEnhance.Sharpness),
    "rotate": lambda image, strength: image.rotate(
        _MOST_DEGREES * strength, Image.Resampling.BILINEAR, fillcolor=_GREY
    ),
    "shear across": lambda image, strength: _affine(image, 1, _MOST_SHEAR * strength, 0, 0, 1, 0),
    "shear down": lambda image, strength: _affine(image, 1, 0, 0, _MOST_SHEAR * strength, 1, 0),
    "shift across": lambda image, strength: _affine(image, 1, 0, _MOST_SHIFT * strength * image.width, 0, 1, 0),
    "shift down": lambda image, strength: _affine(image, 1, 0, 0, 0, 1, _MOST_SHIFT * strength * image.height),
}


def rand_augment(pixels: Pixels, count: int, magnitude: float, rng: np.random.Generator) -> Pixels:
    """Draws `count` ops, and applies each half of the time."""
    image, ops = Image.fromarray(pixels), list(OPS.values())
    for index in rng.integers(len(ops), size=count).tolist():
        if rng.random() < _CHANCE:
            strength = min(max(rng.normal(magnitude, _MAGNITUDE_DEVIATION) / _FULL_MAGNITUDE, 0.0), 1.0)
            image = ops[index](image, strength if rng.random() < 0.5 else -strength)
    return np.asarray(image)
