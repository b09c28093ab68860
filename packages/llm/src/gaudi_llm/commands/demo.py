"""The `demo` command: the whole `lora` path on made-up instructions and a tiny model."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

from gaudi_core.common.console import say
from gaudi_core.recipes.demo import DemoArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.output import check_output
from gaudi_core.storage.pretrained import quiet_transformers
from gaudi_llm.arguments import GenerateArguments, LoraArguments
from gaudi_llm.commands.generate import generate
from gaudi_llm.commands.tuning import fine_tune
from gaudi_llm.data.forms import prompt_text

_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

_NEXT_STEP = """
To train on your own rows of instruction, input and output, run:

  gaudi-llm lora --model_name_or_path HuggingFaceTB/SmolLM2-135M \\
    --train_file rows.json --validation_split_percentage 4 --do_train --do_eval --bf16 \\
    --train_on_inputs False --learning_rate 1e-3 --warmup_ratio 0.1 --num_train_epochs 1 \\
    --lora_target_modules q_proj k_proj v_proj o_proj --output_dir out
"""


def demo(args: DemoArguments, runtime: Runtime) -> None:
    folder, device_flags = args.claim_folder("gaudi-llm"), args.device_flags()
    training = LoraArguments(
        train_file=str(folder / "numbers.json"),
        validation_split_percentage=10,
        train_on_inputs=False,
        lora_target_modules=["all-linear"],
        lora_rank=16,
        lora_dropout=0.0,
        num_train_epochs=8,
        learning_rate=5e-3,
        **args.training_flags(),
    )
    check_output(training)

    say(f"Making 1000 instructions and a tiny, untrained Llama in {folder}")
    numbers = [f"{number:03}" for number in np.random.default_rng(0).permutation(1000)]
    rows = [
        {"instruction": f"Spell {number}.", "output": "".join(f" {_DIGITS[int(digit)]}" for digit in number)}
        for number in numbers
    ]
    (folder / "numbers.json").write_text(json.dumps(rows, indent=1))
    texts = [prompt_text({"form": "alpaca", "prompt": row["instruction"], "input": ""}) + row["output"] for row in rows]
    _write_model(folder / "untrained", texts)
    accuracy = fine_tune(training, runtime)["eval_accuracy"]

    prompts = [row["instruction"] for row in rows[:3]]
    say("\nAnswering three held-out instructions")
    flags = {"model_name_or_path": training.output_dir, "max_new_tokens": 8, "json": True, **device_flags}
    generate(GenerateArguments(prompts=prompts, **flags), runtime)
    print(f"\nRight tokens in held-out answers: {accuracy:.0%}.")
    print(_NEXT_STEP)


def _write_model(folder: Path, texts: list[str]) -> None:
    tokenizer = Tokenizer(models.BPE())
    digits, words = pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([digits, words]), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["</s>"], initial_alphabet=words.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    set_seed(0)
    config = LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,  # the head stays frozen, and must be able to tell tokens apart as it is
        bos_token_id=None,
        eos_token_id=0,
    )
    with quiet_transformers():
        LlamaForCausalLM(config).save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
