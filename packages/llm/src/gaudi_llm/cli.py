"""The `gaudi-llm` command."""

from collections.abc import Sequence

from gaudi_core.recipes.program import Command, deferred, run_program
from gaudi_llm.arguments import GenerateArguments, LlamaDemoArguments, LoraArguments, MergeArguments
from gaudi_llm.trl_arguments import DpoArguments, SftArguments

_TUNE = deferred("gaudi_llm.commands.tuning:fine_tune")
COMMANDS = {
    "lora": Command("Fine-tune a LoRA adapter, or evaluate a language model.", LoraArguments, _TUNE),
    "sft": Command("Fine-tune all weights of a language model, or train one from scratch.", SftArguments, _TUNE),
    "dpo": Command("Tune a language model on pairs of a chosen and a rejected answer.", DpoArguments, _TUNE),
    "generate": Command(
        "Stream an answer to each prompt.", GenerateArguments, deferred("gaudi_llm.commands.generate:generate")
    ),
    "merge": Command(
        "Write a stock model with an adapter merged into it.",
        MergeArguments,
        deferred("gaudi_llm.commands.merge:merge"),
    ),
    "demo": Command(
        "Teach a tiny Llama to spell numbers. Needs no download.",
        LlamaDemoArguments,
        deferred("gaudi_llm.commands.demo:demo"),
    ),
}


def main(words: Sequence[str] | None = None) -> int:
    return run_program("gaudi-llm", COMMANDS, words)
