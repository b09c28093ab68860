"""How many frames a clip gives. Where the config does not say, the preprocessor and the model are asked."""

import bisect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from gaudi_audio.data.packing import Arrays, ConvStack
from gaudi_audio.data.recording import Waveform
from gaudi_core.common.errors import UserError

_PROBES = range(4_000, 12_000)  # in samples: room for a few frames of any model
_LENGTH_METHODS = ("_get_feat_extract_output_lengths", "_get_subsampling_output_length")
_WINDOW = 400  # of the usual spectrogram


def takes_waveforms(config: Any) -> bool:
    return hasattr(config, "conv_kernel")


def fit_stack(frames: Callable[[int], int]) -> ConvStack:
    """Any chain of windows and strides counts as one convolution does, which two steps of `frames` pin down."""
    before = frames(_PROBES[0])
    first, second = (_PROBES[bisect.bisect_left(_PROBES, before + more, key=frames)] for more in (1, 2))
    return ConvStack((first - before * (second - first),), (second - first,))


class Features:
    """A model's preprocessor, run on one clip at a time so that no clip's statistics see padding."""

    def __init__(self, extractor: Any) -> None:
        self._extractor = extractor
        self._of_silence = cache(lambda samples: self(np.zeros(samples, np.float32)))
        self._name = extractor.model_input_names[0]
        self.is_fixed = (
            self._of_silence(_PROBES[0])[self._name].shape == self._of_silence(_PROBES[-1])[self._name].shape
        )
        """Whether it pads and cuts every clip to one size, as AST's and Whisper's do."""

    def __call__(self, waveform: Waveform) -> Arrays:
        rate = self._extractor.sampling_rate
        arrays = self._extractor([waveform], sampling_rate=rate, return_attention_mask=True, return_tensors="np")
        return {name: np.asarray(array[0]) for name, array in arrays.items()}

    def width(self, samples: int) -> int:
        return len(self._of_silence(samples)[self._name])

    def frames(self, samples: int) -> int:
        """Those of `width` that the attention mask keeps."""
        return int(self._of_silence(samples)["attention_mask"].sum())

    def most_samples(self) -> int | None:
        """What lies beyond them is cut off."""
        if not self.is_fixed:
            return None
        hundredth = self._extractor.sampling_rate // 100
        most: int = getattr(self._extractor, "n_samples", None) or self.width(_PROBES[0]) * hundredth
        return most


def least_samples(config: Any, extractor: Any) -> int:
    """The shortest clip that gives the model's layers a frame."""
    if takes_waveforms(config):
        return ConvStack.of(config).samples(getattr(config, "squeeze_factor", 1))
    features = Features(extractor)
    return _WINDOW if features.is_fixed else max(_WINDOW, fit_stack(features.frames).samples(1))


def output_frames(model: Any, extractor: Any) -> ConvStack:
    """From samples to the frames that a CTC head sees."""
    config = model.config
    if takes_waveforms(config):
        conv = ConvStack.of(config)
        adapters = config.num_adapter_layers if getattr(config, "add_adapter", False) else 0
        strides = (config.adapter_stride,) * adapters if adapters else ()
        return ConvStack(conv.kernels + (1,) * adapters, conv.strides + strides)  # an adapter pads its kernel away
    features = Features(extractor)
    methods = [getattr(model, name) for name in _LENGTH_METHODS if hasattr(model, name)]
    if features.is_fixed or not methods:
        raise UserError(
            f"A {config.model_type} model with a {type(extractor).__name__} does not say how many frames a clip gives, "
            "which the CTC loss needs. Give a checkpoint such as facebook/wav2vec2-base, with its own preprocessor."
        )
    return fit_stack(lambda samples: int(methods[0](torch.tensor([features.frames(samples)]))))
