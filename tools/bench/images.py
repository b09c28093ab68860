"""Images per second and core: gaudi-vision's training input against a plain Pillow pipeline, on the same crops."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

from gaudi_vision.data.decoding import Encoded, read_bytes
from gaudi_vision.data.framing import Framing, random_box

Pipeline = Callable[[Path, np.random.Generator], Any]

_SIZES = ((4032, 3024), (2048, 1536), (500, 375))
_ROUNDS = 3


def write_photo(path: Path, size: tuple[int, int], rng: np.random.Generator) -> None:
    """Detail at every scale, so that it compresses about as a photograph does."""
    pixels = np.full((size[1], size[0], 3), 128, np.float32)
    for cell in (1, 2, 8, 32, 128):
        noise = rng.integers(0, 256, (size[1] // cell + 1, size[0] // cell + 1, 3), np.uint8)
        layer = Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR)
        pixels += (np.asarray(layer, np.float32) - 128) * np.float32(0.06 * cell**0.4)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)


def plain_pipeline(path: Path, rng: np.random.Generator) -> Any:
    image = Image.open(path).convert("RGB")
    left, top, width, height = random_box(*image.size, rng)
    image = image.crop((left, top, left + width, top + height)).resize((224, 224), Image.Resampling.BILINEAR)
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else image
    return np.ascontiguousarray(((np.asarray(image, np.float32) / 255 - 0.5) / 0.5).transpose(2, 0, 1))


def rate(pipeline: Pipeline, path: Path, crops: int) -> float:
    started = time.thread_time()
    for seed in range(crops):
        pipeline(path, np.random.default_rng(seed))
    return crops / (time.thread_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench.images", description=__doc__)
    parser.add_argument("--crops", type=int, default=30, help="in each round")
    crops, framing = parser.parse_args().crops, Framing(ViTImageProcessorPil())
    pipelines = plain_pipeline, lambda path, rng: framing.augmented(Encoded(read_bytes(path)), rng)
    print(f"{'JPEG':<24}{'plain':>8}{'ours':>8}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "photo.jpg")
        for size in _SIZES:
            write_photo(path, size, np.random.default_rng(0))
            rounds = [[rate(pipeline, path, crops) for pipeline in pipelines] for _ in range(_ROUNDS)]
            plain, ours = map(statistics.median, zip(*rounds, strict=True))
            name = f"{size[0]} x {size[1]}, {path.stat().st_size / 1000:.0f} KB"
            print(f"{name:<24}{plain:>8.1f}{ours:>8.1f}{ours / plain:>7.2f}x", flush=True)


if __name__ == "__main__":
    main()
