"""Tiny image classifiers, and drawn images."""

import json

import numpy as np
import torch
from PIL import Image

COLOURS = {"blue": (40, 60, 220), "green": (30, 200, 60), "red": (220, 40, 40)}
_LAYERS = {"patch_size": 8, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_VIT = _LAYERS | {"intermediate_size": 48}
_SWIN = {"patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_TOWERS = {"vision_config": _VIT | {"image_size": 32}}
OURS = {
    "vit": _VIT,
    "swin": _SWIN,
    "deit": _VIT | {"architectures": ["DeiTForImageClassification"]},
    "distilled deit": _VIT | {"architectures": ["DeiTForImageClassificationWithTeacher"]},
    "dinov2": _LAYERS | {"image_size": 48, "mlp_ratio": 2},  # as published, with positions for a larger image
    "dinov2_with_registers": _LAYERS | {"image_size": 48, "mlp_ratio": 2, "num_register_tokens": 2},
}
STOCK = {
    "resnet": _STAGES | {"embedding_size": 8},
    "convnext": _STAGES | {"num_stages": 2, "drop_path_rate": 0.1},
    "efficientnet": {"width_coefficient": 0.05, "depth_coefficient": 0.1, "hidden_dim": 64, "depth_divisor": 4}
    | {"kernel_sizes": [3, 5], "in_channels": [32, 16], "out_channels": [16, 24], "strides": [1, 2]}
    | {"num_block_repeats": [1, 11], "expand_ratios": [1, 2], "batch_norm_momentum": 0.1},
    "mobilevit": {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [4, 4, 8, 8, 8, 8, 16], "num_attention_heads": 2},
    "mobilenet_v2": {"depth_multiplier": 0.1, "expand_ratio": 2.0, "finegrained_output": False},
    "swinv2": _SWIN,
    "beit": _VIT | {"use_relative_position_bias": True},
    "levit": {"patch_size": 16, "hidden_sizes": [16, 24, 32], "depths": [1, 1, 1], "num_attention_heads": [2, 2, 2]}
    | {"key_dim": [4, 4, 4], "architectures": ["LevitForImageClassificationWithTeacher"]},
    "clip": _TOWERS,
    "siglip": _TOWERS,
    "hiera": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "num_query_pool": 1, "image_size": [32, 32]}
    | {"masked_unit_size": [2, 2], "masked_unit_attention": [True, False]},
    "bit": _STAGES | {"hidden_sizes": [32, 32], "embedding_size": 8, "num_groups": 2, "global_padding": "same"},
    "pvt": _STAGES
    | {"num_encoder_blocks": 2, "sequence_reduction_ratios": [2, 1], "patch_sizes": [4, 2], "strides": [4, 2]}
    | {"num_attention_heads": [1, 2], "mlp_ratios": [2, 2]},
    "poolformer": _STAGES
    | {"num_encoder_blocks": 2, "patch_sizes": [7, 3], "strides": [4, 2], "padding": [2, 1], "drop_path_rate": 0.1},
    "cvt": {"embed_dim": [8, 8, 16], "num_heads": [1, 1, 2], "depth": [1, 2, 3]},
    "focalnet": _STAGES | {"embed_dim": 8, "focal_levels": [2, 2], "focal_windows": [3, 3]},
}
SIZES = OURS | STOCK


def make_classifier(family, **changes):
    from transformers import AutoConfig, AutoModelForImageClassification

    torch.manual_seed(0)
    settings = {"image_size": 32, "num_labels": 5} | SIZES[family] | changes
    model = AutoModelForImageClassification.from_config(AutoConfig.for_model(family.split()[-1], **settings)).eval()
    with torch.no_grad():  # norms start at 1, and biases at 0, which would hide a wrong use of them
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
        # With the statistics that batch norms start from, the logits would hardly depend on the image.
        if norms := [each for each in model.modules() if isinstance(each, torch.nn.modules.batchnorm._BatchNorm)]:
            momenta = [each.momentum for each in norms]
            for norm in norms:
                norm.train().momentum = 1.0
                norm.weight.uniform_(0.8, 1.2)  # some start near 0
            model(torch.randn(16, 3, 1, 1) + torch.randn(16, 3, settings["image_size"], settings["image_size"]))
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.eval().momentum = momentum
    return model


def write_classifier(folder, model, **processor):
    model.save_pretrained(folder)
    settings = {"image_processor_type": "ViTImageProcessor", "size": 32, "image_mean": [0.4, 0.5, 0.6]} | processor
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def stock_logits(folder, files):
    """Image by image, from the saved model and processor with no argument."""
    from transformers import AutoModelForImageClassification
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    model = AutoModelForImageClassification.from_pretrained(folder)
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    with torch.no_grad():
        inputs = (processor(Image.open(file), return_tensors="pt")["pixel_values"] for file in files)
        return torch.cat([model(each).logits for each in inputs])


def stock_loss(folder, images):
    """On the class folders in `images`."""
    files = sorted(images.glob("*/*"))
    labels = torch.tensor([sorted(COLOURS).index(file.parent.name) for file in files])
    return torch.nn.functional.cross_entropy(stock_logits(folder, files), labels).item()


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


def write_stripes(folder, counts):
    """Class folders of whole numbers only, so that every machine writes the same."""
    for step, (label, count) in enumerate(counts.items(), 1):
        (folder / label).mkdir(parents=True)
        for number in range(count):
            pixels = (np.arange(16 * 16 * 3) * step + 7 * number) % 256
            Image.fromarray(pixels.astype(np.uint8).reshape(16, 16, 3)).save(folder / label / f"{number}.bmp")
    return folder
