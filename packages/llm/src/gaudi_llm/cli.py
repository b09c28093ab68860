"""The `gaudi-llm` command."""

from collections.abc import Sequence

from gaudi_core.recipes.program import TRAINING_FLAGS, Command, deferred, run_program
from gaudi_llm.arguments import GenerateArguments, LlamaDemoArguments, LoraArguments, MergeArguments
from gaudi_llm.trl_arguments import DpoArguments, SftArguments

_TUNE = deferred("gaudi_llm.commands.tuning:fine_tune")
_EXAMPLE = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M",
    "train_file": "rows.json",
    "do_train": True,
    "output_dir": "out",
}
_COMMON = ("validation_file", "do_eval", *TRAINING_FLAGS, "max_seq_length")
COMMANDS = {
    "lora": Command(
        "Fine-tune a LoRA adapter, or evaluate a language model.",
        LoraArguments,
        _TUNE,
        _EXAMPLE,
        (*_COMMON, "lora_rank"),
    ),
    "sft": Command(
        "Fine-tune all weights of a language model, or train one from scratch.", SftArguments, _TUNE, _EXAMPLE, _COMMON
    ),
    "dpo": Command(
        "Tune a language model on pairs of a chosen and a rejected answer.",
        DpoArguments,
        _TUNE,
        _EXAMPLE | {"train_file": "pairs.json"},
        ("validation_file", "do_eval", *TRAINING_FLAGS, "beta", "chat_prompt"),
    ),
    "generate": Command(
        "Answer each prompt.",
        GenerateArguments,
        deferred("gaudi_llm.commands.generate:generate"),
        {"model_name_or_path": "out", "prompts": ["Name three rivers."]},
        ("prompt_file", "compare_base", "max_new_tokens", "temperature", "json", "device", "bf16"),
    ),
    "merge": Command(
        "Write a stock model with an adapter merged into it.",
        MergeArguments,
        deferred("gaudi_llm.commands.merge:merge"),
        {"model_name_or_path": "out", "output_dir": "merged"},
        ("base_model",),
    ),
    "demo": Command(
        "Teach a tiny Llama to spell numbers. Needs no download.",
        LlamaDemoArguments,
        deferred("gaudi_llm.commands.demo:demo"),
    ),
}


def main(words: Sequence[str] | None = None) -> int:
    return run_program("gaudi-llm", COMMANDS, words)
