"""The commands that take either kind of speech recogniser."""

from pathlib import Path

from gaudi_audio.arguments import AsrArguments
from gaudi_audio.commands import asr
from gaudi_audio.commands.whisper import fine_tune_whisper
from gaudi_audio.models.loading import RECOGNIZER
from gaudi_audio.models.whisper_loading import WHISPER
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.models import load_config


def recognize(args: AsrArguments, runtime: Runtime, checkpoint: Path | None = None) -> dict[str, float]:
    config = load_config(args, RECOGNIZER, WHISPER)
    if WHISPER.covers(config):
        return fine_tune_whisper(args, config, runtime, checkpoint)
    args.settle_for_ctc()
    return asr.recognize(args, runtime, checkpoint)
