"""Tiny ViTs and Swins, and drawn images."""

import json

import numpy as np
import torch
from PIL import Image

COLOURS = {"blue": (40, 60, 220), "green": (30, 200, 60), "red": (220, 40, 40)}
SIZES = {
    "vit": {
        "patch_size": 8,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    },
    "swin": {"patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4},
}


def make_classifier(family, **changes):
    from transformers import AutoConfig, AutoModelForImageClassification

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{"image_size": 32, "num_labels": 5} | SIZES.get(family, {}) | changes)
    model = AutoModelForImageClassification.from_config(config).eval()
    with torch.no_grad():  # norms start at 1, and biases at 0, which would hide a wrong use of them
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def write_classifier(folder, model, **processor):
    model.save_pretrained(folder)
    settings = {"image_processor_type": "ViTImageProcessor", "size": 32, "image_mean": [0.4, 0.5, 0.6]} | processor
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def smooth_image(width, height, seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def write_images(folder, per_class, seed):
    rng = np.random.default_rng(seed)
    for label, colour in COLOURS.items():
        (folder / label).mkdir(parents=True)
        for number in range(per_class):
            image = smooth_image(*rng.integers(20, 150, 2).tolist(), rng.integers(2**32))
            Image.blend(image, Image.new("RGB", image.size, colour), 0.5).save(folder / label / f"{number}.jpg")
    return folder


def write_cifar(folder, images):
    """The class folders in `images`, as the Parquet files of CIFAR-10's repository."""
    import datasets
    import pyarrow.parquet

    features = datasets.Features(
        {"img": datasets.Image(), "label": datasets.ClassLabel(names=["red", "green", "blue"])}
    )
    (folder / "plain_text").mkdir(parents=True)
    for split in ("train", "test"):
        rows = [
            {"img": {"bytes": path.read_bytes(), "path": None}, "label": features["label"].str2int(path.parent.name)}
            for path in sorted((images / split).glob("*/*"))
        ]
        table = pyarrow.Table.from_pylist(rows, features.arrow_schema)
        pyarrow.parquet.write_table(table, folder / "plain_text" / f"{split}-00000-of-00001.parquet")
    return folder
