"""The `demo` command: the whole `classify` path on synthetic sounds and a tiny model."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray
from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2Model, set_seed

from gaudi_audio.arguments import ClassifyArguments, PredictArguments
from gaudi_audio.commands.classify import classify
from gaudi_audio.commands.predict import predict
from gaudi_core.common.console import say
from gaudi_core.recipes.demo import DemoArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.output import check_output
from gaudi_core.storage.pretrained import quiet_transformers

Signal = NDArray[np.float64]

_RATE = 16_000
_CLIPS_PER_CLASS = {"train": 60, "test": 20}

_NEXT_STEP = """
To train on your own clips, put each class in a folder of its own and run:

  gaudi-audio classify --model_name_or_path facebook/wav2vec2-base-960h \\
    --train_dir clips/train --validation_dir clips/test --do_train --do_eval --bf16 \\
    --num_train_epochs 6 --learning_rate 5e-5 --warmup_ratio 0.1 \\
    --per_device_train_batch_size 16 --output_dir out
"""


def _tone(hertz: Signal) -> Signal:
    return np.sin(2 * np.pi * np.cumsum(hertz) / _RATE)


# Each takes the sample times in seconds and a random pitch factor.
_SOUNDS: dict[str, Callable[[Signal, float, np.random.Generator], Signal]] = {
    "beeps": lambda time, pitch, _: _tone(np.full_like(time, 900 * pitch)) * (np.sin(2 * np.pi * 5 * pitch * time) > 0),
    "buzz": lambda time, pitch, _: 2 * (time * 130 * pitch % 1) - 1,
    "hiss": lambda time, _, rng: 0.4 * rng.standard_normal(len(time)),
    "siren": lambda time, pitch, _: _tone(pitch * (900 + 400 * np.sin(2 * np.pi * 3 * time))),
    "whistle": lambda time, pitch, _: _tone(pitch * (2600 + 60 * np.sin(2 * np.pi * 6 * time))),
}


def demo(args: DemoArguments, runtime: Runtime) -> None:
    folder, device_flags = args.claim_folder("gaudi-audio"), args.device_flags()
    training = ClassifyArguments(
        train_dir=str(folder / "sounds" / "train"),
        validation_dir=str(folder / "sounds" / "test"),
        num_train_epochs=10,
        learning_rate=2e-3,
        **args.training_flags(),
    )
    check_output(training)

    say(f"Making {len(_SOUNDS)} kinds of sound and a tiny, untrained Wav2Vec2 in {folder}")
    _write_sounds(folder / "sounds")
    _write_model(folder / "untrained")
    accuracy = classify(training, runtime)["eval_accuracy"]

    say("\nPredicting one held-out clip of each kind")
    files = [str(folder / "sounds" / "test" / name / "00.wav") for name in _SOUNDS]
    predict(PredictArguments(model_name_or_path=training.output_dir, files=files, **device_flags), runtime)
    print(f"\nAccuracy on held-out clips: {accuracy:.0%}. Guessing would give {1 / len(_SOUNDS):.0%}.")
    print(_NEXT_STEP)


def _write_sounds(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for split, count in _CLIPS_PER_CLASS.items():
        for name, sound in _SOUNDS.items():
            (folder / split / name).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                time = np.arange(int(_RATE * rng.uniform(0.4, 1.2))) / _RATE
                clip = sound(time, rng.uniform(0.8, 1.25), rng) + rng.uniform(0.02, 0.2) * rng.standard_normal(
                    len(time)
                )
                soundfile.write(folder / split / name / f"{number:02}.wav", 0.3 * clip, _RATE)


def _write_model(folder: Path) -> None:
    set_seed(0)
    config = Wav2Vec2Config(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        conv_dim=(64,) * 7,
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=4,
        classifier_proj_size=32,
    )
    with quiet_transformers():
        Wav2Vec2Model(config).save_pretrained(folder)
    Wav2Vec2FeatureExtractor(sampling_rate=_RATE).save_pretrained(folder)
