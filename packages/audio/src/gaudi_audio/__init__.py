"""Fine-tune speech and audio models on Intel Gaudi. Each recipe of `gaudi-audio` is also a function here."""

from gaudi_audio.arguments import AsrArguments, ClassifyArguments
from gaudi_audio.cli import COMMANDS
from gaudi_core.recipes.function import as_function

__all__ = ["asr", "classify"]

asr = as_function("gaudi-audio", "asr", COMMANDS, AsrArguments)
classify = as_function("gaudi-audio", "classify", COMMANDS, ClassifyArguments)
