"""The static forward pass against the stock one, on a small random copy of the run's architecture."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import Wav2Vec2Config, Wav2Vec2ForSequenceClassification

from gaudi_audio.heads import StaticLogits
from gaudi_audio.kernels import check_kernels, plain_attention
from gaudi_audio.packing import ConvStack, pack_frames, pack_waveforms, pad_rows
from gaudi_core.runtime.base import Runtime
from gaudi_core.selfcheck import find_mismatch


def check_all(runtime: Runtime) -> dict[str, str | None]:
    """This package's part of `gaudi-core doctor`."""
    families = {
        "static Wav2Vec2 (group norm)": Wav2Vec2Config(),
        "static Wav2Vec2 (layer norm)": Wav2Vec2Config(feat_extract_norm="layer", do_stable_layer_norm=True),
    }
    return check_kernels(runtime) | {name: check_static_forward(config) for name, config in families.items()}


def check_static_forward(config: Any) -> str | None:
    """How logits or gradients differ, on the CPU in fp32. Leaves the random generators as they were."""
    narrow = copy.deepcopy(config)
    narrow.update(
        {
            "num_hidden_layers": 2,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_attention_heads": 2,
            "num_conv_pos_embedding_groups": 2,
            "classifier_proj_size": 16,
            "conv_dim": [16] * len(config.conv_dim),
            "initializer_range": 0.2,  # large enough for every layer to matter
        }
    )
    conv = ConvStack.of(narrow)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = Wav2Vec2ForSequenceClassification(narrow).eval()
        clips = [torch.randn(conv.samples(frames) + conv.hop // 2) for frames in (9, 4)]

        def with_gradients(logits: Tensor) -> dict[str, Tensor]:
            weights = dict(model.named_parameters())
            gradients = torch.autograd.grad(logits.square().sum(), list(weights.values()), materialize_grads=True)
            return {"logits": logits, "gradient": torch.cat([gradient.flatten() for gradient in gradients])}

        def static() -> dict[str, Tensor]:
            lengths = [conv.frames(len(clip)) for clip in clips]
            slots = sum(conv.slots(len(clip)) for clip in clips) + 1
            arrays, starts = pack_waveforms([clip.numpy() for clip in clips], slots, conv)
            arrays |= pack_frames(lengths, tokens=16, examples=3, width=10)
            frames = [
                torch.arange(start, start + length).numpy() for start, length in zip(starts, lengths, strict=True)
            ]
            arrays["token_frame"] = pad_rows(frames, 16)
            inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
            return with_gradients(StaticLogits(model, plain_attention, torch.float32).eval()(inputs)[: len(clips)])

        return find_mismatch(static, lambda: with_gradients(torch.cat([model(clip[None]).logits for clip in clips])))
