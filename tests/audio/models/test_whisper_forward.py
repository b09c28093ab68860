"""Our pass over Whisper, against the stock model."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from gaudi_audio.commands.whisper_predict import cut_at_pauses
from gaudi_audio.data.utterances import Utterance
from gaudi_audio.data.whisper_batches import Transcripts, WhisperAudio
from gaudi_audio.kernels.spectrogram import LogMel
from gaudi_audio.models import whisper
from gaudi_audio.models.selfcheck import clips_of
from gaudi_audio.models.whisper_loading import check_static_whisper
from gaudi_audio.models.whisper_task import StaticWhisper
from gaudi_core.common.errors import UserError
from gaudi_core.kernels.attention import cpu_attention
from gaudi_core.training.task import StepSeed
from tests.support import CLOSE, tone
from tests.whispers import make_extractor, make_whisper

pytestmark = pytest.mark.model


def _data(model, samples, tokens):
    rng = np.random.default_rng(0)
    waveforms = [rng.normal(0, 0.1, each).astype(np.float32) for each in samples]
    targets = [rng.integers(0, 250, each).tolist() for each in tokens]
    utterances = list(map(Utterance, clips_of(waveforms, 16_000), targets))
    return Transcripts(utterances, WhisperAudio(model.config, make_extractor())), waveforms, targets


def _stock_loss(model, features, targets):
    rows = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, targets)), batch_first=True, padding_value=-100)
    labels = rows[:, 1:].contiguous()
    return model(features, decoder_input_ids=rows[:, :-1].clamp(min=0), labels=labels).loss * (labels >= 0).sum()


def _with_gradients(model, loss):
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    return {"loss": loss} | dict(zip(trained, torch.autograd.grad(loss / 10, list(trained.values())), strict=True))


@pytest.mark.parametrize("bins", [80, 128])
def test_log_mel_is_the_preprocessors_at_full_size(bins):
    extractor, rng = transformers.WhisperFeatureExtractor(feature_size=bins), np.random.default_rng(0)
    waveforms = [rng.normal(0, 0.1, 480_000), tone(440, 2.5), np.zeros(1), rng.normal(0, 1e-3, 479_999)]
    waveforms = [each.astype(np.float32) for each in waveforms]
    signals = WhisperAudio(transformers.WhisperConfig(), extractor).inputs(waveforms, 4, 1500)["signals"]
    with torch.autocast("cpu"):
        found = LogMel(extractor)(signals).mT
    wanted = extractor(waveforms, sampling_rate=16_000, return_tensors="pt")["input_features"]
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3)  # of a range of 2, and only 80 dB below a pure tone


@pytest.mark.parametrize("spare", [0, 3])
@pytest.mark.parametrize(
    ("samples", "tokens"), [((1, 3000, 3001), (5, 9, 2)), ((16_000, 700), (3, 30)), ((14_840, 14_841), (17, 4))]
)
def test_loss_and_gradients_are_the_stock_models(samples, tokens, spare):
    model, extractor = make_whisper().train(), make_extractor()
    data, waveforms, targets = _data(model, samples, tokens)
    rows = range(len(data))
    batch = data.collate(rows, tuple(size + spare for size in data.needs(rows)), None)
    found = StaticWhisper(model, extractor, cpu_attention, torch.float32, recompute=bool(spare))(batch.inputs)["loss"]
    features = extractor(waveforms, sampling_rate=16_000, return_tensors="pt")["input_features"]
    wanted = _stock_loss(model, features, targets)
    torch.testing.assert_close(_with_gradients(model, found), _with_gradients(model, wanted), **CLOSE[torch.float32])
    assert batch.count == sum(tokens) - len(tokens)


def test_masks_and_dropped_layers_are_those_that_the_host_drew():
    rates = {"encoder_layerdrop": 0.5, "decoder_layerdrop": 0.5, "mask_feature_prob": 0.3, "mask_time_prob": 0.3}
    model, extractor = make_whisper(apply_spec_augment=True, **rates), make_extractor()
    data, waveforms, targets = _data(model, (9000, 4000), (9, 5))
    batches = (data.collate([0, 1], data.needs([0, 1]), StepSeed(0, 0, step)).inputs for step in range(99))
    inputs = next(each for each in batches if each["encoder_gates"].sum() == each["decoder_gates"].sum() == 1)
    found = StaticWhisper(model, extractor, cpu_attention, torch.float32)(inputs)["loss"]

    time, bins = inputs["time_mask"], inputs["bin_mask"]
    assert time.any(dim=1).all() and bins.any(dim=1).all() and not time[1, 25:].any()  # noqa: PT018
    features = extractor(waveforms, sampling_rate=16_000, return_tensors="pt")["input_features"]
    features[bins] = 0
    features.mT[:, : time.shape[1]][time] = 0
    for name, stack in model.eval().model.named_children():
        stack.layers = stack.layers[int(inputs[f"{name}_gates"].int().argmax()) :][:1]
    torch.testing.assert_close(found, _stock_loss(model, features, targets), **CLOSE[torch.float32])


def test_the_self_check_stops_a_wrong_pass(monkeypatch):
    check_static_whisper(make_whisper(), make_extractor())
    monkeypatch.setattr(whisper, "merged_weight", lambda layer: layer.weight * 1.1)
    with pytest.raises(UserError, match="not that of this Whisper: in the self-check, its logits is off"):
        check_static_whisper(make_whisper(), make_extractor())


@given(st.integers(0, 5000), st.integers(1, 2000))
def test_pieces_hold_every_sample_once(samples, block):
    waveform = np.random.default_rng(samples).normal(size=samples).astype(np.float32)
    pieces = list(cut_at_pauses(np.split(waveform, range(block, samples, block)), 600))
    assert np.array_equal(np.concatenate(pieces), waveform)
    assert all(400 <= len(piece) <= 600 for piece in pieces[:-1])
    assert len(pieces[-1]) <= 600


def test_a_recording_is_cut_in_its_pause():
    waveform = np.concatenate([tone(300, 24), np.zeros(8000), tone(300, 20)]).astype(np.float32)
    first, _ = cut_at_pauses([waveform], 480_000)
    assert 24 < len(first) / 16_000 < 24.5
