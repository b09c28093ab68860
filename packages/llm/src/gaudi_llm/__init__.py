"""Fine-tune language models on Intel Gaudi. Each recipe of `gaudi-llm` is also a function here."""

from gaudi_core.recipes.function import as_function
from gaudi_llm.arguments import LoraArguments
from gaudi_llm.cli import COMMANDS
from gaudi_llm.trl_arguments import DpoArguments, SftArguments

__all__ = ["dpo", "lora", "sft"]

dpo = as_function("gaudi-llm", "dpo", COMMANDS, DpoArguments)
lora = as_function("gaudi-llm", "lora", COMMANDS, LoraArguments)
sft = as_function("gaudi-llm", "sft", COMMANDS, SftArguments)
