"""Audio files as other programs write them."""

import io

import av
import numpy as np
import soundfile


def sweep(seconds, rate):
    """No two stretches are alike, and a burst of noise at the start makes the first packets the largest."""
    time = np.arange(round(seconds * rate)) / rate
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, len(time)) * (time < 1)
    return (0.3 * np.sin(2 * np.pi * (200 + 5 * time) * time) + noise).astype(np.float32)


def by_libsndfile(samples, rate, kind, subtype=None, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind, **options)
    return file.getvalue()


def by_ffmpeg(samples, rate, kind, codec, variable=False, **options):
    with av.open(file := io.BytesIO(), "w", kind, options=options) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        if variable:
            stream.options = {"flags": "+qscale", "global_quality": "472"}
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def mp3_without_xing(samples, rate, variable=True):
    return by_ffmpeg(samples, rate, "mp3", "libmp3lame", variable, write_xing="0")


def piped_flac(samples, rate):
    """An encoder that cannot go back leaves the length and the checksum at zero."""
    content = bytearray(by_libsndfile(samples, rate, "FLAC"))
    content[21] &= 0xF0
    content[22:42] = bytes(20)
    return bytes(content)
