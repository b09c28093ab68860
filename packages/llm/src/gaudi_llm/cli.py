"""The `gaudi-llm` command.

Each command imports its recipe late: torch must not load before `start_runtime` has set the environment.
"""

from collections.abc import Sequence

from gaudi_core.cli import Command, run_program
from gaudi_core.output import check_output
from gaudi_core.runtime import start_runtime
from gaudi_llm.arguments import GenerateArguments, LlamaDemoArguments, LoraArguments, MergeArguments


def _lora(args: LoraArguments) -> None:
    checkpoint = check_output(args)
    runtime = start_runtime(args)
    from gaudi_llm.recipe import fine_tune

    fine_tune(args, runtime, checkpoint)


def _generate(args: GenerateArguments) -> None:
    runtime = start_runtime(args)
    from gaudi_llm.generate import generate

    generate(args, runtime)


def _merge(args: MergeArguments) -> None:
    from gaudi_llm.merge import merge

    merge(args)


def _demo(args: LlamaDemoArguments) -> None:
    runtime = start_runtime(args)
    from gaudi_llm.demo import demo

    demo(args, runtime)


COMMANDS = {
    "lora": Command("Fine-tune a LoRA adapter, or evaluate a language model.", LoraArguments, _lora),
    "generate": Command("Stream an answer to each prompt.", GenerateArguments, _generate),
    "merge": Command("Write a stock model with an adapter merged into it.", MergeArguments, _merge),
    "demo": Command("Teach a tiny Llama to spell numbers. Needs no download.", LlamaDemoArguments, _demo),
}


def main(words: Sequence[str] | None = None) -> int:
    return run_program("gaudi-llm", COMMANDS, words)
