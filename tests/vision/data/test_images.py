"""From files to pixels."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from gaudi_core import UserError
from gaudi_core.data.rows import Row
from gaudi_vision.data.decoding import Encoded, ImageError
from gaudi_vision.data.framing import Framing, Normalize, random_box
from gaudi_vision.data.images import announce_12_bits, scan
from tests.pictures import make_classifier, smooth_image, write_classifier

PICTURE = smooth_image(64, 48)
GREY = PICTURE.convert("L")
DEEP = np.asarray(GREY).astype(np.uint16) * 257


def encode(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def turned(image, orientation, format):
    """Stored so that the EXIF orientation brings it upright."""
    ways = Image.Transpose
    undo = [
        ways.FLIP_LEFT_RIGHT,
        ways.ROTATE_180,
        ways.FLIP_TOP_BOTTOM,
        ways.TRANSPOSE,
        ways.ROTATE_90,
        ways.TRANSVERSE,
    ]
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"JPEG": {"quality": 98, "subsampling": 0}, "WEBP": {"lossless": True}}.get(format, {})
    return encode(image.transpose([*undo, ways.ROTATE_270][orientation - 2]), format, exif=exif, **options)


def raw_png(pixels, interlaced):
    """Pillow writes neither Adam7 nor 16-bit colour."""
    passes = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
    parts = [pixels[y::down, x::across] for x, y, across, down in passes] if interlaced else [pixels]
    kind = {2: 4, 3: 2, 4: 6}[pixels.shape[2]]
    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 8 * pixels.itemsize, kind, 0, 0, interlaced)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for part in parts for row in part))
    chunks = [b"IHDR" + header, b"IDAT" + data, b"IEND"]
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def with_clear_corner(image):
    """The image with a black, transparent corner, and how that should look."""
    clear, white = image.convert(image.mode + "A"), image.copy()
    clear.paste(0, (0, 0, 20, 20))
    white.paste("white", (0, 0, 20, 20))
    return encode(clear, "PNG"), white, 0


def with_odd_tag():
    """Turned by its EXIF, which also holds a resolution as text."""
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    return encode(PICTURE.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif)


def white_is_zero():
    black_is_zero = encode(Image.fromarray(65535 - DEEP), "TIFF")
    return black_is_zero.replace(*(struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0)), 1)


def in_12_bits(image):
    return np.rint(np.asarray(image) * (4095 / 255)).astype(np.uint16)


PALETTE = PICTURE.quantize(64)
FORMS = {
    **{name: (encode(PICTURE, name), PICTURE, 0) for name in ("PNG", "BMP", "TIFF", "PPM")},
    "WebP": (encode(PICTURE, "WEBP", quality=95), PICTURE, 3),
    "progressive JPEG": (encode(PICTURE, "JPEG", quality=95, progressive=True), PICTURE, 3),
    "interlaced PNG": (raw_png(np.asarray(PICTURE), interlaced=True), PICTURE, 0),
    "CMYK JPEG": (encode(PICTURE.convert("CMYK"), "JPEG", quality=95), PICTURE, 3),
    "CMYK TIFF": (encode(PICTURE.convert("CMYK"), "TIFF"), PICTURE, 0),
    "grey JPEG": (encode(GREY, "JPEG", quality=95), GREY, 1),
    "black and white": (encode(GREY.convert("1"), "PNG"), GREY.convert("1"), 0),
    "palette PNG": (encode(PALETTE, "PNG"), PALETTE, 0),
    "interlaced GIF": (encode(PALETTE, "GIF", interlace=True), PALETTE, 0),
    "clear palette entry": (encode(Image.new("P", (9, 5)), "PNG", transparency=0), Image.new("L", (9, 5), 255), 0),
    "alpha": with_clear_corner(PICTURE),
    "grey with alpha": with_clear_corner(GREY),
    **{f"16-bit {name}": (encode(Image.fromarray(DEEP), name), GREY, 0) for name in ("PNG", "TIFF", "PPM")},
    "16-bit big-endian TIFF": (
        encode(Image.frombytes("I;16B", GREY.size, DEEP.astype(">u2").tobytes()), "TIFF"),
        GREY,
        0,
    ),
    "16-bit colour PNG": (raw_png((np.asarray(PICTURE).astype(int) * 257).astype(">u2"), False), PICTURE, 0),
    **{f"12-bit {name}": (encode(Image.fromarray(in_12_bits(GREY)), name), GREY, 0) for name in ("PNG", "TIFF")},
    **{
        f"12-bit {mode} PNG": (
            raw_png(in_12_bits(PICTURE.convert(mode)).astype(">u2"), False),
            PICTURE.convert(mode),
            0,
        )
        for mode in ("RGB", "RGBA", "LA")
    },
    "dark 16-bit PNG": (encode(Image.fromarray(np.full((5, 9), 16 * 257, "u2")), "PNG"), Image.new("L", (9, 5), 16), 0),
    "dark 8-bit PNG": (encode(Image.new("RGB", (9, 5), (9, 9, 9)), "PNG"), Image.new("L", (9, 5), 9), 0),
    "AVIF": (encode(PICTURE, "AVIF", quality=95), PICTURE, 3),
    "EXIF AVIF": (turned(PICTURE, 6, "AVIF"), PICTURE, 4),
    "32-bit TIFF of bytes": (encode(GREY.convert("I"), "TIFF"), GREY, 0),
    "16-bit TIFF, white is zero": (white_is_zero(), GREY, 0),
    "odd EXIF tag": (with_odd_tag(), PICTURE, 0),
    "unreadable EXIF": (encode(PICTURE, "PNG", exif=b"Exif\0\0nonsense"), PICTURE, 0),
    "float TIFF": (encode(Image.fromarray((DEEP / 65535).astype(np.float32)), "TIFF"), GREY, 0),
    **{f"EXIF {number}": (turned(PICTURE, number, "JPEG"), PICTURE, 1) for number in range(2, 9)},
    **{f"EXIF {name}": (turned(PICTURE, 6, name), PICTURE, 0) for name in ("PNG", "TIFF", "WEBP")},
}


def difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize("form", FORMS)
def test_each_form_decodes_to_the_upright_picture(form):
    content, expected, lossiness = FORMS[form]
    image = Encoded(content)
    assert image.size == expected.size
    assert difference(image.decode(), expected.convert("RGB")) <= lossiness


@pytest.mark.parametrize(
    "form", ["PNG", "BMP", "TIFF", "WebP", "AVIF", "progressive JPEG", "grey JPEG", "interlaced GIF"]
)
def test_a_truncated_file_is_found_also_at_the_smallest_scale(form):
    content = FORMS[form][0]
    for length in (0, 5, 30, len(content) * 3 // 4):
        with pytest.raises(ImageError, match=r"truncated|empty|not a JPEG"):
            Encoded(content[:length]).decode(1 / 8)


def test_12_bits_are_announced(capsys):
    pictures, _ = scan(
        [Row(name, lambda name=name: FORMS[name][0], "") for name in ("16-bit PNG", "12-bit PNG", "PNG")]
    )
    announce_12_bits(pictures)
    assert "1 of 3 images have 16 bits but no value over 4095, and are read as 12-bit" in capsys.readouterr().err


def test_values_of_unknown_scale_are_refused_and_not_clipped():
    with pytest.raises(ImageError, match="not within 0 to 1,"):
        Encoded(encode(Image.fromarray(DEEP.astype(np.float32)), "TIFF")).decode()


PROCESSORS = {
    "resize": {"size": {"height": 24, "width": 40}, "resample": 3, "image_std": [0.2, 0.3, 0.4]},
    "crop": {"image_processor_type": "DeiTImageProcessor", "size": 40, "crop_size": 32, "do_normalize": False},
    "share": {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}, "crop_pct": 0.8},
    "blue first": {"image_processor_type": "MobileViTImageProcessor", "size": {"shortest_edge": 36}, "crop_size": 32},
    "normalised twice": {"image_processor_type": "EfficientNetImageProcessor", "resample": 0, "rescale_offset": True}
    | {"rescale_factor": 1 / 127.5, "image_std": [0.47, 0.48, 0.49]},
    "normalised twice, cropped": {"image_processor_type": "EfficientNetImageProcessor", "size": 40, "crop_size": 32}
    | {"do_center_crop": True},
}


def load_processor(folder, **settings):
    return AutoImageProcessor.from_pretrained(
        write_classifier(folder, make_classifier("vit"), **settings), backend="pil"
    )


@pytest.mark.model
@pytest.mark.parametrize("kind", PROCESSORS)
def test_evaluation_gets_what_the_processor_makes(tmp_path, kind):
    processor, content = load_processor(tmp_path, **PROCESSORS[kind]), encode(smooth_image(300, 170), "JPEG")
    framing = Framing(processor)
    pixels = framing.whole(Encoded(content), exact=True)
    assert pixels.dtype == np.uint8
    expected = processor(Image.open(io.BytesIO(content)), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(Normalize(framing)(torch.tensor(pixels[None])), expected)
    assert difference(framing.whole(Encoded(content), exact=False), pixels) < 3


@pytest.mark.model
@pytest.mark.parametrize("kind", PROCESSORS)
def test_another_size_is_saved_with_the_processor_and_shows_the_same_part(tmp_path, kind):
    photo = Encoded(encode(smooth_image(300, 150), "PNG"))
    own, larger = (Framing(load_processor(tmp_path, **PROCESSORS[kind]), side) for side in (None, 96))
    larger.processor.save_pretrained(tmp_path)
    saved = AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    pixels = larger.whole(photo, exact=True)
    assert pixels.shape == (96, 96, 3)
    expected = saved(photo.decode(), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(Normalize(larger)(torch.tensor(pixels[None])), expected)
    assert difference(Image.fromarray(pixels).resize(own.size), own.whole(photo, exact=True)) < 3


def test_a_crop_has_the_colours_of_the_whole_where_the_model_takes_blue_first(tmp_path):
    framing, red = Framing(load_processor(tmp_path, **PROCESSORS["blue first"])), Image.new("RGB", (50, 40), "red")
    crop = framing.augmented(Encoded(encode(red, "PNG")), np.random.default_rng(0))
    expected = framing.processor(red, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(Normalize(framing)(torch.tensor(crop[None])), expected)


def test_a_processor_that_does_more_is_refused(tmp_path):
    processor = load_processor(tmp_path)
    processor.normalize = lambda image, *_, **__: image**2
    with pytest.raises(UserError, match="does more than resize, crop and normalise"):
        Framing(processor)


def test_a_processor_without_one_size_is_refused(tmp_path):
    with pytest.raises(UserError, match="does not bring all images to one size"):
        Framing(load_processor(tmp_path, do_resize=False))


@pytest.mark.model
def test_a_processor_with_only_a_shorter_side_crops_the_centre_also_once_saved(tmp_path):
    framing = Framing(load_processor(tmp_path, size={"shortest_edge": 48}))
    assert np.array_equal(framing.whole(Encoded(FORMS["PNG"][0]), exact=True), PICTURE.crop((8, 0, 56, 48)))
    framing.processor.save_pretrained(tmp_path)
    saved = AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    assert saved(PICTURE, return_tensors="np")["pixel_values"].shape == (1, 3, 48, 48)


def test_a_crop_of_a_reduced_jpeg_is_the_plain_crop(tmp_path, monkeypatch):
    framing, photo = Framing(load_processor(tmp_path)), smooth_image(643, 481)
    content, decode, widths, flips = turned(photo, 6, "JPEG"), Encoded.decode, [], []
    monkeypatch.setattr(Encoded, "decode", lambda *args: widths.append((image := decode(*args)).width) or image)
    for seed in range(20):
        left, top, width, height = random_box(*photo.size, rng := np.random.default_rng(seed))
        expected = np.asarray(photo.crop((left, top, left + width, top + height)).resize((32, 32), Image.BILINEAR))
        flips.append(rng.random() < 0.5)
        found = framing.augmented(Encoded(content), np.random.default_rng(seed))
        assert difference(found, expected[:, ::-1] if flips[-1] else expected) < 3
        assert 32 <= min(width, height) * widths[-1] / photo.width < 70
    assert 0 < sum(flips) < 20


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(0, 99))
def test_a_random_box_lies_inside_the_image(width, height, seed):
    left, top, across, down = random_box(width, height, np.random.default_rng(seed))
    assert 0 <= left < left + across <= width
    assert 0 <= top < top + down <= height


def test_random_boxes_span_the_areas_and_aspects():
    boxes = np.array([random_box(1000, 1000, np.random.default_rng(seed)) for seed in range(10_000)])
    areas, aspects = boxes[:, 2] * boxes[:, 3] / 1e6, boxes[:, 2] / boxes[:, 3]
    assert [areas.min(), areas.max(), aspects.min(), aspects.max()] == pytest.approx([0.08, 1, 3 / 4, 4 / 3], abs=0.02)
