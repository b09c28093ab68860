"""Fine-tune image classifiers on Intel Gaudi. Each recipe of `gaudi-vision` is also a function here."""

from gaudi_core.recipes.function import as_function
from gaudi_vision.arguments import ClassifyArguments
from gaudi_vision.cli import COMMANDS

__all__ = ["classify"]

classify = as_function("gaudi-vision", "classify", COMMANDS, ClassifyArguments)
