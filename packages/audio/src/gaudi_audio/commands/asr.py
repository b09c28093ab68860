"""The `asr` recipe. The checkpoint decides which of its two forms runs."""

from pathlib import Path

from gaudi_audio.arguments import AsrArguments
from gaudi_audio.commands.ctc import fine_tune_ctc
from gaudi_audio.commands.whisper import fine_tune_whisper
from gaudi_audio.models.loading import RECOGNIZER
from gaudi_audio.models.whisper_loading import WHISPER
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.models import load_config


def recognize(args: AsrArguments, runtime: Runtime, checkpoint: Path | None = None) -> dict[str, float]:
    config = load_config(args, RECOGNIZER, WHISPER)
    return (fine_tune_whisper if WHISPER.covers(config) else fine_tune_ctc)(args, config, runtime, checkpoint)
