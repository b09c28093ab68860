"""What the model card says of using an audio model."""

from typing import Any

from gaudi_core.recipes.usage import classifier_usage, pipeline_usage

_IMPORTS = "import soundfile\nimport soxr\n"
_READING = """samples, rate = soundfile.read("clip.wav", dtype="float32", always_2d=True)
samples = soxr.resample(samples.mean(axis=1), rate, pipe.feature_extractor.sampling_rate)
"""
_PADDING = """

**Give the pipeline one clip at a time.** This model's first layer has a group norm over the whole input, so the
padding of a batch changes its results, with or without an attention mask. `gaudi-audio predict` uses each clip's true
length, at any batch size."""


def audio_usage(model: Any, classifies: bool = False) -> str:
    if classifies:
        text = classifier_usage(model, "gaudi-audio", "audio-classification", _IMPORTS, _READING, "samples")
    else:
        greedy = ', generate_kwargs={"num_beams": 1}' * model.config.is_encoder_decoder  # as it was evaluated
        call = f'{_READING}print(pipe(samples{greedy})["text"])'
        text = pipeline_usage(model, "gaudi-audio", "automatic-speech-recognition", _IMPORTS, call)
    use, heading, labels = text.partition("\n\n## ")
    return use + _PADDING * (getattr(model.config, "feat_extract_norm", None) == "group") + heading + labels
