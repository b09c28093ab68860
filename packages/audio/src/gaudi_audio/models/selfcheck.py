"""Our forward passes against the stock one, on a small random copy of the run's architecture."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gaudi_audio.data.batches import PackedInputs
from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.data.frames import Features, takes_waveforms
from gaudi_audio.data.packing import ConvStack, as_tensors
from gaudi_audio.data.padded import PaddedInputs
from gaudi_audio.data.recording import Waveform
from gaudi_audio.models.stock import StockLogits
from gaudi_audio.models.wav2vec2 import StaticHead
from gaudi_core.data.rows import Row
from gaudi_core.kernels.attention import plain_attention
from gaudi_core.runtime.selfcheck import find_mismatch, miniature, with_gradient
from gaudi_core.storage.adapters import adapt_like

NARROW: dict[str, Any] = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_conv_pos_embedding_groups": 2,
    "classifier_proj_size": 16,
    "initializer_range": 0.2,  # large enough for every layer to matter
}


def check_static_forward(config: Any, head: type[StaticHead], like: Any = None) -> str | None:
    """How logits or gradients differ, on the CPU in fp32, with adapters `like` those of the run's model."""
    with miniature(config, _narrow_sizes(config)) as narrow:
        conv = ConvStack.of(narrow)
        model = adapt_like(head.stock_classes[type(narrow)](narrow), like).eval()
        waveforms = [torch.randn(conv.samples(frames) + conv.hop // 2) for frames in (9, 4)]
        expected = [model(waveform[None]).logits[0] for waveform in waveforms]

        def static() -> dict[str, Tensor]:
            inputs = _roomy_batch(waveforms, partial(PackedInputs, config=narrow))
            return _results(model, head(model, plain_attention, torch.float32).eval()(inputs), expected)

        return find_mismatch(static, partial(_results, model, expected, expected))


def check_fitted_forward(stock_class: Any, config: Any, extractor: Any, like: Any = None) -> str | None:
    """The same for a model's own pass: fitted and on a padded batch, against itself as it was on each clip alone."""
    with miniature(config, _narrow_sizes(config) | {"_attn_implementation": "eager"}) as narrow:
        twin = adapt_like(stock_class(narrow), like).eval()
        waveforms = [torch.randn(samples) for samples in (4_100, 2_500, 2_700)]
        features = None if takes_waveforms(narrow) else Features(extractor)
        alone = [as_tensors(features(each.numpy())) if features else {"input_values": each} for each in waveforms]
        expected = [twin(**{name: each[None] for name, each in clip.items()}).logits[0] for clip in alone]

        def fitted() -> dict[str, Tensor]:
            model = adapt_like(stock_class(narrow), like).eval()
            model.load_state_dict(twin.state_dict())
            logits = StockLogits(model)
            inputs = _roomy_batch(
                waveforms, partial(PaddedInputs, config=narrow, extractor=extractor, work=logits.work)
            )
            return _results(model, logits(inputs), expected)

        return find_mismatch(fitted, partial(_results, twin, expected, expected))


def _narrow_sizes(config: Any) -> dict[str, Any]:
    convolutions = {"conv_dim": [16] * len(config.conv_dim)} if takes_waveforms(config) else {}
    return NARROW | convolutions | {"output_hidden_size": NARROW["hidden_size"]}


def _results(model: Any, logits: Iterable[Tensor], like: list[Tensor]) -> dict[str, Tensor]:
    """Of the rows and frames that are no padding."""
    return with_gradient(model, torch.cat([found[: len(wanted)] for found, wanted in zip(logits, like, strict=False)]))


def clips_of(waveforms: list[Waveform], rate: int) -> list[Clip]:
    return [Clip(Row("", {"array": each, "sampling_rate": rate}.copy, ""), len(each), b"") for each in waveforms]


def _roomy_batch(waveforms: list[Tensor], make_inputs: Callable[..., PackedInputs | PaddedInputs]) -> dict[str, Any]:
    """A batch with room to spare in every size."""
    reader = ClipReader(rate=16_000, normalizes=False, min_samples=1, max_samples=max(map(len, waveforms)))
    audio = make_inputs(clips_of([waveform.numpy() for waveform in waveforms], reader.rate), reader)
    rows = range(len(waveforms))
    return audio.collate(rows, tuple(size + 2 for size in audio.needs(rows)), None).inputs
