"""From an image file of any ordinary form to upright, 8-bit RGB."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from gaudi_core.common.errors import first_line
from gaudi_core.data.rows import Media

# Only these are tried: some of Pillow's other readers start outside programs.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm"),
}
_TO_CONVERT = (".heic", ".heif", ".avif")  # named as faults, where another extension is passed over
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
_MOST_PIXELS = 2**28
_MOST_FILE_BYTES = 2**30
Image.MAX_IMAGE_PIXELS = None  # ours holds instead: Pillow's is below the largest phone cameras
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error)


class ImageError(ValueError):
    """Why an image cannot be used, as a clause about it."""


def read_bytes(media: Media) -> bytes:
    if isinstance(media, bytes):
        return media
    if not isinstance(media, Path):
        raise ImageError("it holds neither a path nor an image file's bytes")
    try:
        if media.exists() and not media.is_file():  # reading a pipe would never end
            raise ImageError("it is not a file")
        if media.stat().st_size > _MOST_FILE_BYTES:
            raise ImageError(f"it is larger than {_MOST_FILE_BYTES >> 30} GB")
        return media.read_bytes()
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
            if self._image.format == "PNG":  # its EXIF may follow the pixels, whose damage must not pass for EXIF's
                self._image.load()
        orientation = _orientation(self._image)
        self._turn = _UPRIGHT_BY.get(orientation)
        width, height = self._image.size
        self.size = (height, width) if orientation in _SIDEWAYS else (width, height)
        """Width and height, once upright."""

    def decode(self, scale: float = 1.0) -> Image.Image:
        """At no less than `scale` times its size. A JPEG decodes much faster at a half, a quarter or an eighth."""
        image = self._image
        with _explaining():
            if scale <= 0.5:
                image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
            image.load()
            image = _to_rgb(image)
        # Not ImageOps.exif_transpose, which also writes the EXIF anew and fails on odd tags.
        return image if self._turn is None else image.transpose(self._turn)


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
        raise ImageError("it is not a JPEG, PNG, WebP, BMP, TIFF, GIF or PPM image; convert it to one") from error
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
