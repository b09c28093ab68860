"""The `classify` recipe in miniature, for the check of the step."""

import io
from functools import partial
from typing import Any

import numpy as np
import transformers
from PIL import Image
from transformers import ViTImageProcessorPil

from gaudi_core.data.rows import Row
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.stepcheck import ROWS, Trial
from gaudi_core.training.task import Task
from gaudi_vision.data.framing import Framing
from gaudi_vision.data.images import Picture
from gaudi_vision.models.layers import StaticClassifier
from gaudi_vision.models.task import ImageClassification

_SIDE = 8
_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate")
# Each family reads its own of these.
_SIZES: dict[str, Any] = {"image_size": _SIDE, "patch_size": 2, "window_size": 2, "depths": [2], "num_heads": [2]}
_CONVOLUTIONS: dict[str, Any] = {
    "width_coefficient": 0.05,
    "depth_coefficient": 1.0,
    "hidden_dim": 64,
    "kernel_sizes": [3],
    "in_channels": [32],
    "out_channels": [32],
    "strides": [1],
    "num_block_repeats": [2],
    "expand_ratios": [2],
}


def trial(kind: type[StaticClassifier]) -> Trial:
    return Trial(f"classify ({kind.name.removeprefix('static ')})", partial(_build, kind))


def stock_trial() -> Trial:
    """For a model's own pass: one with convolutions, batch norms and dropout."""
    return Trial("classify (EfficientNet)", _build_stock)


def _build_stock(runtime: Runtime, dropout: float) -> Task:
    settings: dict[str, Any] = _CONVOLUTIONS | {"num_labels": 3, "dropout_rate": dropout, "drop_connect_rate": dropout}
    config = transformers.EfficientNetConfig(initializer_range=0.1, **settings)
    return _task(transformers.EfficientNetForImageClassification(config), runtime)


def _build(kind: type[StaticClassifier], runtime: Runtime, dropout: float) -> Task:
    configure = kind.stock_class.config_class
    sizes = _SIZES | kind.narrow_sizes(configure(**_SIZES))
    config = configure(num_labels=3, initializer_range=0.1, **sizes, **dict.fromkeys(_DROPOUTS, dropout))
    return _task(kind.stock_class(config), runtime)


def _task(model: Any, runtime: Runtime) -> Task:
    framing = Framing(ViTImageProcessorPil(size={"height": _SIDE, "width": _SIDE}))
    task = ImageClassification(model, framing, runtime, vars(runtime.args)["gradient_checkpointing"])
    pictures = []
    for row, pixels in enumerate(np.random.default_rng(0).integers(256, size=(ROWS, _SIDE, _SIDE, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        pictures.append(Picture(Row("", file.getvalue, model.config.id2label[row // (ROWS // 2)]), b""))
    task.train_data = task.examples(pictures, ROWS // 2, trains=True)
    return task
