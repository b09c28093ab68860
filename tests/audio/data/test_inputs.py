import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from gaudi_audio.data.clips import ClipReader
from gaudi_audio.data.decoding import decode
from gaudi_audio.data.masking import span_mask
from gaudi_core.data.rows import Row
from tests.support import stock_inputs, tone


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 8_000, 1, "PCM_16"),
        ("a.wav", 16_000, 2, "PCM_U8"),
        ("a.wav", 96_000, 6, "FLOAT"),
        ("a.wav", 11_025, 3, "PCM_24"),
        ("a.wav", 32_000, 4, "PCM_32"),
        ("a.wav", 8_000, 1, "ULAW"),
        ("a.AIFF", 88_200, 5, "PCM_16"),
        ("a.flac", 22_050, 2, "PCM_24"),
        ("a.ogg", 48_000, 2, "VORBIS"),
        ("a.mp3", 44_100, 2, "MPEG_LAYER_III"),
    ],
)
def test_any_format_is_downmixed_and_resampled(tmp_path, name, rate, channels, subtype):
    only_last_channel = np.outer(tone(440, 1, rate), np.eye(channels)[-1])
    soundfile.write(tmp_path / name, only_last_channel, rate, subtype)
    samples = decode(tmp_path / name, 16_000)
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples[800:-800], tone(440, 1)[800:-800] / channels, atol=0.02)
    np.testing.assert_array_equal(decode((tmp_path / name).read_bytes(), 16_000), samples)


def test_the_scan_names_each_fault(tmp_path):
    soundfile.write(tmp_path / "silent.wav", np.zeros(800), 16_000)
    soundfile.write(tmp_path / "short.wav", np.zeros(160), 16_000)
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8_000)
    soundfile.write(tmp_path / "nan.wav", np.full(800, np.nan), 16_000, "FLOAT")
    soundfile.write(tmp_path / "whole.flac", np.random.default_rng(0).uniform(-1, 1, 40_000), 16_000)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "whole.flac").read_bytes()[:30_000])
    soundfile.write(tmp_path / "whole.wav", tone(440, 1), 16_000)
    (tmp_path / "cut.wav").write_bytes((tmp_path / "whole.wav").read_bytes()[:9_000])
    (tmp_path / "text.wav").write_text("not audio")
    (tmp_path / "phone.m4a").write_bytes(b"\0\0\0 ftypM4A ")
    (tmp_path / "renamed.wav").write_bytes(b"\0\0\0 ftypM4A ")
    expected = {
        "renamed.wav": "corrupt",
        "short.wav": "lasts 10 ms, and the model needs at least 25 ms",
        "empty.wav": "lasts 0 ms",
        "nan.wav": "NaN",
        "cut.flac": "corrupt",
        "cut.wav": "cut short",
        "text.wav": "corrupt",
        "phone.m4a": "corrupt",
        "gone.wav": "No such file",
    }
    reader = ClipReader(16_000, normalizes=True, min_samples=400, max_samples=16_000)
    clips, faults = reader.scan([Row.of_file(tmp_path / name, name=name) for name in ("silent.wav", *expected)])
    assert [fault.row for fault in faults if expected[fault.row] in fault.reason] == list(expected)
    assert not reader.read(clips[0]).any()


def test_a_streamed_wav_with_no_length_in_its_header_is_whole(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(440, 1), 16_000)
    content = bytearray((tmp_path / "a.wav").read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    assert len(decode(bytes(content), 16_000)) == 16_000


def test_normalisation_is_stocks(sounds):
    path = sounds / "train" / "low" / "0.wav"
    reader = ClipReader(16_000, normalizes=True, min_samples=400, max_samples=320_000)
    (clip,), _ = reader.scan([Row.of_file(path)])
    np.testing.assert_allclose(reader.read(clip), stock_inputs(path)[0], atol=1e-5)


def test_training_draws_every_window_and_evaluation_takes_the_first():
    reader = ClipReader(16_000, normalizes=False, min_samples=400, max_samples=400)
    (clip,), _ = reader.scan([Row("ramp", {"array": np.arange(403.0), "sampling_rate": 16_000}.copy, "")])
    assert {reader.read(clip, np.random.default_rng(seed))[0] for seed in range(50)} == {0, 1, 2, 3}
    np.testing.assert_array_equal(reader.read(clip), np.arange(400))


@given(st.integers(1, 300), st.integers(1, 30), st.integers(0, 6), st.integers(0, 99))
def test_the_minimum_never_covers_over_a_fifth_of_a_clip(frames, span, min_spans, seed):
    assert span_mask(frames, 0.0, span, min_spans, np.random.default_rng(seed)).mean() <= 0.2


@pytest.mark.parametrize(("frames", "probability"), [(1000, 0.05), (200, 0.05), (100, 0.5)])
def test_long_clips_are_masked_as_much_as_stock_masks_them(frames, probability):
    from transformers.models.wav2vec2.modeling_wav2vec2 import _compute_mask_indices

    np.random.seed(0)
    rng = np.random.default_rng(0)
    stock = np.mean([_compute_mask_indices((1, frames), probability, 10, min_masks=2) for _ in range(400)])
    assert np.mean([span_mask(frames, probability, 10, 2, rng) for _ in range(400)]) == pytest.approx(stock, rel=0.04)


def test_short_clips_are_still_masked():
    assert 2 <= span_mask(20, 0.05, 10, 2, np.random.default_rng(0)).sum() <= 4
