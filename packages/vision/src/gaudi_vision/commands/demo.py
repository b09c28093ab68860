"""The `demo` command: the whole `classify` path on drawn patterns and a tiny model."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from transformers import ViTConfig, ViTModel, set_seed

from gaudi_core.common.console import say
from gaudi_core.common.files import write_json
from gaudi_core.recipes.demo import DemoArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.output import check_output
from gaudi_core.storage.pretrained import quiet_transformers
from gaudi_vision.arguments import ClassifyArguments, PredictArguments
from gaudi_vision.commands.classify import classify
from gaudi_vision.commands.predict import predict

Grid = NDArray[np.float64]

_SIDE = 32
_IMAGES_PER_CLASS = {"train": 100, "test": 20}

_NEXT_STEP = """
To train on your own images, put each class in a folder of its own and run:

  gaudi-vision classify --model_name_or_path google/vit-base-patch16-224 \\
    --train_dir images/train --validation_dir images/test --do_train --do_eval --bf16 \\
    --num_train_epochs 2 --learning_rate 1e-4 --warmup_ratio 0.1 \\
    --per_device_train_batch_size 16 --output_dir out
"""

# Each takes a wave across and a wave down.
_PATTERNS: dict[str, Callable[[Grid, Grid], Grid]] = {
    "checks": lambda across, down: np.sign(across * down),
    "columns": lambda across, _: np.sign(across),
    "plain": lambda across, _: 0 * across,
    "rows": lambda _, down: np.sign(down),
}


def demo(args: DemoArguments, runtime: Runtime) -> None:
    folder, device_flags = args.claim_folder("gaudi-vision"), args.device_flags()
    training = ClassifyArguments(
        train_dir=str(folder / "images" / "train"),
        validation_dir=str(folder / "images" / "test"),
        num_train_epochs=12,
        learning_rate=1e-3,
        **args.training_flags(),
    )
    check_output(training)

    say(f"Drawing {len(_PATTERNS)} kinds of pattern and making a tiny, untrained ViT in {folder}")
    _write_images(folder / "images")
    _write_model(folder / "untrained")
    accuracy = classify(training, runtime)["eval_accuracy"]

    say("\nPredicting one held-out image of each kind")
    files = [str(folder / "images" / "test" / name / "00.png") for name in _PATTERNS]
    predict(PredictArguments(model_name_or_path=training.output_dir, files=files, **device_flags), runtime)
    print(f"\nAccuracy on held-out images: {accuracy:.0%}. Guessing would give {1 / len(_PATTERNS):.0%}.")
    print(_NEXT_STEP)


def _write_images(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for split, count in _IMAGES_PER_CLASS.items():
        for name, pattern in _PATTERNS.items():
            (folder / split / name).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                waves = (np.sin(np.arange(_SIDE) * rng.uniform(0.8, 1.4) + rng.uniform(0, 7)) for _ in range(2))
                shades = pattern(*np.meshgrid(*waves))[..., None] * rng.uniform(40, 90, 3)
                pixels = rng.uniform(110, 145, 3) + shades + rng.normal(0, 8, shades.shape)
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / split / name / f"{number:02}.png")


def _write_model(folder: Path) -> None:
    set_seed(0)
    config = ViTConfig(
        image_size=_SIDE,
        patch_size=8,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    with quiet_transformers():
        ViTModel(config).save_pretrained(folder)
    write_json(folder / "preprocessor_config.json", {"image_processor_type": "ViTImageProcessor", "size": _SIDE})
