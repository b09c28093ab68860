"""From an image file of any ordinary form to upright, 8-bit RGB."""

import io
import math
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from gaudi_core.common.errors import first_line
from gaudi_core.data.rows import Media

# Only these are tried: some of Pillow's other readers start outside programs.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm"),
}
_TO_CONVERT = (".heic", ".heif")  # named as faults, where another extension is passed over
EXTENSIONS = frozenset(extension for extensions in (*_FORMATS.values(), _TO_CONVERT) for extension in extensions)

_UPRIGHT_BY = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_LARGEST_12_BIT = 4095
_LOW_BYTES = {"LA;16B": "RGBA"} | {
    f"{mode};16{order}": f"{mode};16{opposite}" for mode in ("RGB", "RGBA") for order, opposite in ("BL", "LB", "NB")
}
_MOST_PIXELS = 2**28
_MOST_FILE_BYTES = 2**30
Image.MAX_IMAGE_PIXELS = None  # ours holds instead: Pillow's is below the largest phone cameras
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error)


class ImageError(ValueError):
    """Why an image cannot be used, as a clause about it."""


def read_bytes(media: Media) -> bytes:
    if isinstance(media, bytes):
        return media
    if not isinstance(media, Path):
        raise ImageError("it holds neither a path nor an image file's bytes")
    try:
        if "\0" in str(media) or not stat.S_ISREG((status := media.stat()).st_mode):  # reading a pipe would never end
            raise ImageError("it is not a file")
        if status.st_size > _MOST_FILE_BYTES:
            raise ImageError(f"it is larger than {_MOST_FILE_BYTES >> 30} GB")
        with media.open("rb", buffering=0) as file:  # half the system calls, each of which hands on Python's lock
            return file.read()
    except OSError as error:
        raise ImageError(f"it cannot be read ({error.strerror})") from error


class Encoded:
    """An image of which only the header has been read."""

    def __init__(self, content: bytes) -> None:
        if not content:
            raise ImageError("it is empty")
        with _explaining():
            self._image: Image.Image = Image.open(io.BytesIO(content), formats=list(_FORMATS))
            if math.prod(self._image.size) > _MOST_PIXELS:
                raise ImageError(f"it has {math.prod(self._image.size):,} pixels, and the limit is {_MOST_PIXELS:,}")
            self._content, self._layouts = content, set(map(_layout, self._image.tile))  # loading forgets them
            if self._image.format == "PNG":  # its EXIF may follow the pixels, whose damage must not pass for EXIF's
                self._image.load()
        orientation = _orientation(self._image)
        self._turn = _UPRIGHT_BY.get(orientation)
        width, height = self._image.size
        self.size = (height, width) if orientation in _SIDEWAYS else (width, height)
        """Width and height, once upright."""
        self.has_12_bits = False
        """Whether `decode` found 12-bit values in a file that declares 16 bits, as cameras and scanners write them."""

    def check(self) -> None:
        """Raises what `decode` would. A JPEG's damage shows without its colours, and at an eighth of its size."""
        with _explaining():
            self._image.draft("L", (1, 1))
        self.decode()

    def decode(self, scale: float = 1.0) -> Image.Image:
        """At no less than `scale` times its size. A JPEG decodes much faster at a half, a quarter or an eighth."""
        image = self._image
        with _explaining():
            if scale <= 0.5:
                image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
            image.load()
            image = _to_rgb(self._from_12_bits(image) or image)
        # Not ImageOps.exif_transpose, which also writes the EXIF anew and fails on odd tags.
        return image if self._turn is None else image.transpose(self._turn)

    def _from_12_bits(self, image: Image.Image) -> Image.Image | None:
        """Taken for 16 bits, they would be all but black."""
        if image.format not in ("PNG", "TIFF"):
            return None
        is_deep_colour = self._layouts and self._layouts <= _LOW_BYTES.keys()
        if image.mode.startswith("I;16"):
            values = np.asarray(image)[..., None]
        elif is_deep_colour and np.asarray(image)[..., :3].max() <= _LARGEST_12_BIT >> 8:
            values = np.asarray(image).astype(np.uint16) << 8 | self._low_bytes(image)
        else:
            return None
        colour, alpha, tags = values[..., :3], values[..., 3:], getattr(image, "tag_v2", {})
        if not 0 <= colour.min() <= colour.max() <= _LARGEST_12_BIT or (not colour.any() and not _is_12_bit(tags)):
            return None
        self.has_12_bits = not _is_12_bit(tags)
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
            colour = _LARGEST_12_BIT - colour
        opaque = 65535 if alpha.max(initial=0) > _LARGEST_12_BIT else _LARGEST_12_BIT
        shares = np.concatenate([colour / np.float32(_LARGEST_12_BIT), alpha / np.float32(opaque)], axis=-1)
        pixels = np.rint(shares * 255).astype(np.uint8)
        return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)

    def _low_bytes(self, image: Image.Image) -> NDArray[np.uint8]:
        """Of 16-bit colour Pillow keeps the high bytes. Told the opposite byte order, it keeps the others."""
        again: Any = Image.open(io.BytesIO(self._content), formats=[str(image.format)])
        for number, tile in enumerate(again.tile):
            layout = _LOW_BYTES[_layout(tile)]
            again.tile[number] = tile._replace(args=layout if isinstance(tile.args, str) else (layout, *tile.args[1:]))
        return np.asarray(again)[..., [1, 1, 1, 3]] if "LA;16B" in self._layouts else np.asarray(again)


def _is_12_bit(tags: Any) -> bool:
    return bool(tags.get(ExifTags.Base.BitsPerSample) == (12,))


def _layout(tile: Any) -> str:
    """Pillow's name for the order of a file's bytes."""
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _orientation(image: Image.Image) -> int:
    """Upright where the EXIF cannot be read, as in any viewer. Pillow turns a TIFF by itself."""
    try:
        found = 1 if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation)
    except _DAMAGE:
        return 1
    return found if isinstance(found, int) else 1


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError as error:
        raise ImageError("it is not a JPEG, PNG, WebP, AVIF, BMP, TIFF, GIF or PPM image; convert it to one") from error
    except _DAMAGE as error:
        raise ImageError(f"it is truncated or damaged ({first_line(error)})") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values, tags = np.asarray(image, np.float32), getattr(image, "tag_v2", {})
        holds_bytes = tags.get(ExifTags.Base.BitsPerSample) == (32,) and values.max() <= 255
        largest = 1.0 if image.mode == "F" else 255.0 if holds_bytes else 65535.0
        if not 0 <= values.min() <= values.max() <= largest:
            raise ImageError(f"its values are not within 0 to {largest:g}, so their scale is unknown; save it as PNG")
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # white is zero; Pillow inverts only 8 bits
            values = largest - values
        image = Image.fromarray(np.rint(values * (255 / largest)).astype(np.uint8))
    if image.has_transparency_data:  # the colour under a transparent pixel is arbitrary, and often black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
