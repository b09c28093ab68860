"""Mixup, CutMix and RandAugment."""

import json
import shutil

import numpy as np
import pytest
import torch

from gaudi_vision.arguments import AugmentationArguments
from gaudi_vision.data import randaugment
from gaudi_vision.data.images import LabelledImages
from gaudi_vision.data.mixing import mix
from tests.pictures import smooth_image

ALL = ["--mixup_alpha=0.8", "--cutmix_alpha=1", "--randaugment_ops=2"]


def mixed_primaries(seed, **flags):
    """A red, a green and a blue image, each its own class. So a mean colour is the right target."""
    frames = [np.full((20, 30, 3), 255 * each, np.uint8) for each in np.eye(3)]
    rngs = [np.random.default_rng([seed, row]) for row in range(3)]
    pixels, targets = mix(frames, np.eye(3, dtype=bool), AugmentationArguments(**flags), rngs)
    assert [each.mean() for each in frames] == [85] * 3
    return np.stack(pixels), targets


@pytest.mark.parametrize(
    ("flags", "blended", "cut"),
    [
        ({"mixup_alpha": 4}, 1, 0),
        ({"cutmix_alpha": 4}, 0, 1),
        ({"mixup_alpha": 4, "cutmix_alpha": 4, "mixup_prob": 0.6}, 0.3, 0.3),
    ],
)
def test_targets_have_the_shares_of_the_pixels(flags, blended, cut):
    pixels, targets = map(np.concatenate, zip(*(mixed_primaries(seed, **flags) for seed in range(200)), strict=True))
    assert targets == pytest.approx(pixels.mean(axis=(1, 2)) / 255, abs=0.5001 / 255)
    is_mixed, is_even = targets.max(axis=1) < 1, np.ptp(pixels, axis=(1, 2)).max(axis=1) == 0
    assert [(is_mixed & is_even).mean(), (is_mixed & ~is_even).mean()] == pytest.approx([blended, cut], abs=0.05)


@pytest.mark.parametrize("alpha", [0.2, 2])
def test_a_blend_follows_the_beta_distribution(alpha):
    shares = np.concatenate([mixed_primaries(seed, mixup_alpha=alpha)[1].diagonal() for seed in range(400)])
    assert [shares.mean(), shares.var()] == pytest.approx([0.5, 1 / (8 * alpha + 4)], rel=0.1)


@pytest.mark.parametrize("name", randaugment.OPS)
def test_each_op_keeps_the_form_and_grows_with_its_strength(name):
    image = smooth_image(40, 30).point(lambda value: value // 2 + 60)
    weak, strong = (np.asarray(randaugment.OPS[name](image, strength), float) for strength in (0.3, 0.9))
    assert strong.shape == (30, 40, 3)
    weak, strong = (np.abs(each - np.asarray(image)).mean() for each in (weak, strong))
    assert strong > weak or (name in ("autocontrast", "equalize", "invert") and strong == weak > 0)


def test_randaugment_applies_half_of_its_draws_around_the_magnitude(monkeypatch):
    strengths = []
    monkeypatch.setattr(randaugment, "OPS", {"spy": lambda image, strength: strengths.append(strength) or image})
    for seed in range(300):
        randaugment.rand_augment(np.zeros((2, 2, 3), np.uint8), 3, 6, np.random.default_rng(seed))
    found = [len(strengths) / 900, np.mean(np.abs(strengths)), np.mean(np.greater(strengths, 0))]
    assert found == pytest.approx([0.5, 0.6, 0.5], abs=0.06)


@pytest.mark.parametrize("flag", ALL)
def test_each_changes_the_training_images_and_not_the_evaluations(classify_images, monkeypatch, flag):
    collate, batches = LabelledImages.collate, []
    monkeypatch.setattr(LabelledImages, "collate", lambda *args: batches.append(batch := collate(*args)) or batch)
    for name, flags in {"plain": [], "augmented": [flag]}.items():
        classify_images("--do_train", "--do_eval", "--max_steps=1", "--max_eval_samples=4", *flags, out=name)
    trained, scored, other_trained, other_scored = (batch.inputs for batch in batches)
    assert not torch.equal(trained["pixels"], other_trained["pixels"])
    assert other_trained["labels"].is_floating_point() == ("alpha" in flag)
    torch.testing.assert_close(scored, other_scored)


def test_a_resumed_run_draws_the_same_and_needs_the_same_flags(classify_images, tmp_path, capsys):
    flags = ["--do_train", "--max_steps=5", "--save_steps=2", "--per_device_train_batch_size=5", "--max_shapes=2"]
    whole = classify_images(*flags, *ALL)
    shutil.copytree(whole.path / "checkpoint-2", tmp_path / "resumed" / "checkpoint-2")
    classify_images(*flags, out="resumed", code=2)
    message = capsys.readouterr().err.partition("error:")[2]
    assert all(flag.partition("=")[0] in message for flag in ALL)
    resumed = classify_images(*flags, *ALL, "--dataloader_num_workers=3", out="resumed")
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_a_checkpoint_from_before_these_flags_was_trained_without_them(classify_images):
    flags = ["--do_train", "--save_steps=1"]
    path = classify_images(*flags, "--max_steps=1").path / "checkpoint-1" / "checkpoint.json"
    manifest = json.loads(path.read_text())
    later = ("--mixup", "--cutmix", "--randaugment", "--image_size")
    manifest["settings"] = {name: each for name, each in manifest["settings"].items() if not name.startswith(later)}
    path.write_text(json.dumps(manifest))
    classify_images(*flags, "--max_steps=2", "--mixup_alpha=1", code=2)
    classify_images(*flags, "--max_steps=2")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mixup_prob=0.5"], "needs --mixup_alpha or --cutmix_alpha"),
        (["--randaugment_magnitude=5"], "Add --randaugment_ops"),
        (["--mixup_alpha=1", "--per_device_train_batch_size=1"], "pair the images of a batch"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(classify_images, capsys, flags, message):
    classify_images("--do_train", *flags, code=2)
    assert message in capsys.readouterr().err
