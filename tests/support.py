"""Tiny models, synthetic sounds, and a view of an output folder."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

STORED = Path(__file__).with_name("stored")
PITCHES = {"high": 3000, "low": 200, "middle": 900}
FAMILIES = {
    "group-norm": {"feat_extract_norm": "group", "do_stable_layer_norm": False},
    "layer-norm": {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True},
}
DROPOUTS = ("attention_dropout", "activation_dropout", "hidden_dropout", "feat_proj_dropout")
NO_DROPOUT = [f"--{name}=0" for name in DROPOUTS]
NO_RANDOMNESS = [*NO_DROPOUT, "--layerdrop=0", "--mask_time_prob=0"]
# A frozen encoder with random weights cannot tell the pitches apart.
LEARNS = ["--do_train", "--do_eval", "--num_train_epochs=30", "--learning_rate=3e-3", "--no_freeze_feature_encoder"]

# One table for every comparison with a twin.
CLOSE = {torch.float32: {"rtol": 1e-4, "atol": 1e-5}, torch.bfloat16: {"rtol": 5e-2, "atol": 5e-2}}


def thorough(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def tiny_config(kind=None, **changes):
    from transformers import Wav2Vec2Config

    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "conv_dim": (16,) * 7,
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
        "classifier_proj_size": 16,
    }
    return (kind or Wav2Vec2Config)(**sizes | changes)


def write_model(folder, config=None):
    from transformers import AutoModel, Wav2Vec2FeatureExtractor

    torch.manual_seed(0)
    AutoModel.from_config(config or tiny_config()).save_pretrained(folder)
    Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def tone(hertz, seconds, rate=16_000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def write_sounds(folder, per_class, seed, durations=None):
    rng = np.random.default_rng(seed)
    for label, hertz in PITCHES.items():
        (folder / label).mkdir(parents=True)
        for number in range(per_class):
            seconds = rng.uniform(0.15, 0.6) if durations is None else rng.choice(durations)
            clip = tone(hertz * rng.uniform(0.9, 1.1), seconds)
            soundfile.write(folder / label / f"{number}.wav", clip + 0.05 * rng.standard_normal(len(clip)), 16_000)
    return folder


def write_saws(folder):
    """The stored checkpoints' data and flags. Whole numbers only, so that every machine writes the same."""
    for label, period in {"a": 8, "b": 50}.items():
        (folder / label).mkdir(parents=True)
        for number in range(4):
            samples = np.arange(2000 + 400 * number) % period * 500
            soundfile.write(folder / label / f"{number}.wav", samples.astype(np.int16), 16_000)
    flags = ["--do_train", "--max_steps=4", "--per_device_train_batch_size=3", "--learning_rate=1e-2"]
    return ["--train_dir", folder, *flags]


def write_speech(folder, rows, seed, alphabet="дом", pauses=None):
    """A folder with a metadata.csv, in which each letter is a pitch and each space is noise."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    lines = ["file_name,text"]
    for number in range(rows):
        words = ["".join(rng.permutation(list(alphabet))[: rng.integers(1, 4)]) for _ in range(2)]
        pitches = dict(zip(alphabet, PITCHES.values(), strict=True))
        parts = [tone(pitches[each], 0.08) if each != " " else rng.normal(0, 0.3, 1280) for each in " ".join(words)]
        pause = np.zeros(round(16_000 * (rng.uniform(0.02, 0.1) if pauses is None else rng.choice(pauses))))
        soundfile.write(folder / f"{number}.wav", np.concatenate([*parts, pause]), 16_000)
        lines.append(f"{number}.wav,{' '.join(words)}")
    (folder / "metadata.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder


def write_recognizer(folder, letters="ABCDEFGHIJKLMNOPQRSTUVWXYZ'", config=None):
    """A CTC model with random weights and a vocabulary laid out like wav2vec2-base-960h's."""
    import transformers

    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *letters]
    config = config or tiny_config()
    config.update({"vocab_size": len(tokens), "initializer_range": 0.2})
    write_model(folder, config)
    transformers.AutoModelForCTC.from_config(config).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    return folder


def stock_inputs(path):
    """A clip as the stock preprocessor hands it to the model."""
    from transformers import Wav2Vec2FeatureExtractor

    samples, rate = soundfile.read(path, dtype="float32")
    return Wav2Vec2FeatureExtractor()(samples, sampling_rate=rate, return_tensors="pt")["input_values"]


def assert_same_run(first, second):
    torch.testing.assert_close(first.weights, second.weights, **CLOSE[torch.float32])
    for name in {"train_loss", "eval_loss", "eval_accuracy", "eval_cer"} & first.results.keys():
        assert first.results[name] == pytest.approx(second.results[name], abs=1e-5)


def assert_identical(first, second):
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0)
    assert first.results["train_loss"] == second.results["train_loss"]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@dataclass
class Output:
    path: Path

    def json(self, name):
        return json.loads((self.path / name).read_text())

    @property
    def results(self):
        return self.json("all_results.json")

    @property
    def run(self):
        return self.json("run.json")

    @property
    def weights(self):
        (file,) = self.path.glob("*model.safetensors")  # or an adapter's
        return load_file(file)

    @property
    def checkpoints(self):
        return sorted(int(path.name.split("-")[1]) for path in self.path.glob("checkpoint-*"))

    def table(self, name):
        with (self.path / name).open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    def logged(self, key):
        return [entry[key] for entry in self.json("trainer_state.json")["log_history"] if key in entry]
