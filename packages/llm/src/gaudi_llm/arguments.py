"""The flags of the LLM commands."""

from dataclasses import dataclass
from typing import Literal, get_args

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.config.arguments import DataArguments, DeviceArguments, ModelArguments, TrainingArguments
from gaudi_core.config.flags import REQUIRED, Arguments, flag, ignored, refused, with_default
from gaudi_core.config.inputs import InputArguments
from gaudi_core.recipes.demo import DemoArguments

FormName = Literal["alpaca", "chat", "sql", "completion", "messages", "text"]
Method = Literal["lora", "adalora", "ia3", "vera", "ln_tuning"]

_LORA_KEYS = {"lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout", "lora_target_modules": "target_modules"}
METHOD_FLAGS: dict[str, dict[str, str]] = {
    "lora": {"lora_rank": "r", "use_dora": "use_dora", "use_rslora": "use_rslora", **_LORA_KEYS},
    "adalora": {f"adalora_{key}": key for key in ("init_r", "target_r", "tinit", "tfinal", "orth_reg_weight")}
    | {"adalora_delta_t": "deltaT", **_LORA_KEYS},
    "ia3": {"ia3_target_modules": "target_modules", "feedforward_modules": "feedforward_modules"},
    "vera": {"vera_target_modules": "target_modules"},
    "ln_tuning": {"ln_target_modules": "target_modules"},
}
"""Each method's flags, with their keys in PEFT's config."""
_OF_EVERY_METHOD = {"peft_type", "modules_to_save"}
ADAPTER_FLAGS = _OF_EVERY_METHOD.union(*METHOD_FLAGS.values())

_NO_FOLDERS = "text comes from --train_file, --validation_file, --test_file or --dataset_name"
_LOADING = "weights are mapped from disk and converted one by one"
_RUN_CLM = "it belongs to run_clm.py, whose command is `gaudi-llm sft`, which trains all weights"
_IDLE = "it does nothing in optimum-habana either"
_LLAMA_ADAPTER = "it belongs to --peft_type llama-adapter, which is not supported"
_UNSUPPORTED = {
    **dict.fromkeys(("prompt_tuning", "prefix_tuning", "p_tuning"), "it lengthens each row with virtual tokens"),
    **dict.fromkeys(("llama_adapter", "adaption_prompt"), "it gives attention tokens that are not in the row"),
}


def check_method(name: str, subject: str) -> None:
    if name not in METHOD_FLAGS:
        cause = _UNSUPPORTED.get(name.replace("-", "_"), "gaudi-llm has no such method")
        raise UserError(f"{subject} is not supported: {cause}. The methods are {', '.join(get_args(Method))}.")


@dataclass(kw_only=True)
class SourceArguments(ModelArguments):
    """Language model."""

    model_name_or_path: str = flag(REQUIRED, "Hub id or folder of a model, or the folder of an adapter")
    base_model: str | None = flag(None, "where an adapter's base model is, if not where the adapter says")
    tokenizer_name: str | None = flag(None, "Hub id or folder of a tokenizer to use in place of the model's")
    chat_template: str | None = flag(None, "the chat template to use: a Jinja file, or a model that has one")


@dataclass(kw_only=True)
class KernelArguments(DeviceArguments):
    """Language model."""

    bf16: bool = flag(False, "keep frozen weights and activations in bf16; adapters stay in fp32")
    fp8: bool = flag(False, "store the blocks' frozen linear weights in fp8; a Gaudi also multiplies in fp8")
    load_in_4bit: bool = flag(False, "store the blocks' frozen linear weights in NF4, and widen them for each product")
    flash_attention_fast_softmax: bool = flag(False, "use FusedSDPA's faster, less exact softmax", hpu_only=True)
    use_fused_rope: bool = flag(True, "use Gaudi's fused rotary embedding", hpu_only=True)

    attn_softmax_bf16: bool | None = ignored("fused attention sets the softmax's precision itself")
    minimize_memory: bool | None = ignored("--fp8 keeps no second copy of the weights")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fp8 and self.load_in_4bit:
            raise UserError("--fp8 and --load_in_4bit are two ways to store the same weights. Remove one.")


@dataclass(kw_only=True)
class TextArguments(DataArguments):
    """Text."""

    train_file: str | None = flag(
        None, "file to train on: JSON, JSON Lines, CSV, TSV, Parquet, or text with an example on each line"
    )
    max_train_samples: int | None = flag(
        None, "train on only this many rows or blocks, taken from the start", minimum=1
    )
    max_eval_samples: int | None = flag(
        None, "evaluate on only this many rows or blocks, taken from the start", minimum=1
    )
    shuffle_buffer: int = with_default(DataArguments, "shuffle_buffer", 5000)
    validation_split_percentage: int = flag(
        0,
        "without validation data, evaluate on this percentage of the training rows, taken from the start",
        minimum=0,
        maximum=99,
    )
    max_seq_length: int = flag(512, "most tokens in a row or a block; a longer row is cut", minimum=2)
    dataset_concatenation: bool = flag(False, "join the rows and cut them into blocks, in which they see each other")
    train_on_inputs: bool = flag(True, "score the prompts too; if false, only the answers")
    share_prefixes: bool = flag(True, "compute once what several rows of a batch begin with, such as a preamble")
    instruction_column_name: str | None = flag(None, "the column with the instructions (default: instruction)")
    input_column_name: str | None = flag(
        None, "the column with each instruction's input (default: input or context, if there is one)"
    )
    output_column_name: str | None = flag(None, "the column with the answers (default: output or response)")
    text_column_name: str | None = flag(None, "train on this column as plain text")
    chat_prompt: bool = flag(False, "put instruction and input in the tokenizer's chat template")
    sql_prompt: bool = flag(False, "use the text-to-SQL prompt, with the columns question, context and answer")
    keep_linebreaks: bool = flag(True, "keep the line break after each line of a text file")

    train_dir: str | None = refused(None, _NO_FOLDERS)
    validation_dir: str | None = refused(None, _NO_FOLDERS)
    test_dir: str | None = refused(None, _NO_FOLDERS)
    overwrite_cache: bool | None = ignored("no preprocessed data is kept between runs")
    pad_to_max_length: bool | None = ignored("rows are never padded to the window")
    keep_in_memory: bool | None = ignored(_IDLE)
    dataset_seed: int | None = ignored(_IDLE)
    dataset_cache_directory: str | None = ignored("--cache_dir also serves data sets")


@dataclass(kw_only=True)
class AdapterArguments(Arguments):
    """Adapter."""

    peft_type: Method = flag("lora", "the kind of adapter")
    modules_to_save: list[str] | None = flag(None, "modules to train whole and save with the adapter, such as lm_head")
    lora_rank: int = flag(8, "rank of each adapter", minimum=1, aliases=("lora_r",))
    lora_alpha: float = flag(16, "LoRA's alpha; an adapter's output is scaled by alpha / rank", minimum=0)
    lora_dropout: float = flag(0.05, "dropout rate of each adapter's input", minimum=0, maximum=1)
    lora_target_modules: list[str] | None = flag(None, "layers to adapt, or all-linear (default: queries and values)")
    use_dora: bool = flag(False, "DoRA: also train the length of each row of an adapted weight")
    use_rslora: bool = flag(False, "scale an adapter's output by alpha / sqrt(rank), not by alpha / rank")
    adalora_init_r: int = flag(12, "AdaLoRA's rank of each layer at the start", minimum=1)
    adalora_target_r: int = flag(4, "AdaLoRA's mean rank at the end", minimum=1)
    adalora_tinit: int = flag(50, "first steps, in which AdaLoRA prunes nothing", minimum=0)
    adalora_tfinal: int = flag(100, "last steps, in which AdaLoRA's ranks are fixed", minimum=0)
    adalora_delta_t: int = flag(10, "steps between two of AdaLoRA's allocations", minimum=1)
    adalora_orth_reg_weight: float = flag(0.5, "weight of AdaLoRA's orthogonality penalty", minimum=0)
    ia3_target_modules: list[str] | None = flag(None, "layers that IA3 scales")
    feedforward_modules: list[str] | None = flag(None, "the layers in which IA3 scales the input, and not the output")
    vera_target_modules: list[str] | None = flag(None, "layers that VeRA adapts")
    ln_target_modules: list[str] | None = flag(None, "norms that LN tuning trains")

    adapter_layers: int | None = ignored(_LLAMA_ADAPTER)
    adapter_len: int | None = ignored(_LLAMA_ADAPTER)

    def __post_init__(self) -> None:
        check_method(self.peft_type, f"--peft_type {self.peft_type}")
        super().__post_init__()
        if self.peft_type == "adalora" and self.adalora_target_r > self.adalora_init_r:
            raise UserError("AdaLoRA only prunes, so --adalora_target_r must be at most --adalora_init_r.")

    def announce_idle(self, reason: str | None = None) -> None:
        """Name the flags of other methods or, with a `reason` why no new adapter is made, all that were given."""
        used = set() if reason else _OF_EVERY_METHOD.union(METHOD_FLAGS[self.peft_type])
        if idle := sorted(ADAPTER_FLAGS & self.given_names() - used):
            reason = reason or f"The method is --peft_type {self.peft_type}"
            notice(f"{reason}, so these have no effect: {listing([f'--{name}' for name in idle], len(idle))}.")


@dataclass(kw_only=True)
class TuningArguments(SourceArguments, AdapterArguments, TextArguments, KernelArguments, TrainingArguments):
    """Training a language model."""

    neftune_noise_alpha: float = flag(
        0, "strength of NEFTune's noise on the embeddings in training; 5 to 15 is usual", minimum=0
    )
    router_aux_loss_coef: float | None = flag(
        None,
        "weight of the loss that balances experts (default: the config's, if the routers train)",
        minimum=0,
    )
    fp16: bool = with_default(TrainingArguments, "fp16", False)
    save_last_ckpt: bool = with_default(TrainingArguments, "save_last_ckpt", True)
    include_tokens_per_second: bool = with_default(TrainingArguments, "include_tokens_per_second", True)

    use_cache: bool | None = ignored("training keeps no key-value cache")
    use_fast_tokenizer: bool | None = ignored("transformers has one tokenizer for each model")
    low_cpu_mem_usage: bool | None = ignored(_LOADING)
    load_meta_device: bool | None = ignored(_LOADING)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.do_train and self.peft_type == "lora" and self.use_dora and (self.fp8 or self.load_in_4bit):
            narrow = "--fp8" if self.fp8 else "--load_in_4bit"
            raise UserError(f"--use_dora reads the frozen weights themselves, and so does not work with {narrow}.")
        if self.text_column_name and (self.chat_prompt or self.sql_prompt or self.instruction_column_name):
            raise UserError("--text_column_name means plain text, which has no prompt. Remove it or the prompt's flag.")

    @property
    def uses_adapter(self) -> bool:
        return True

    @property
    def cuts_rows(self) -> bool:
        """Whether a row is cut to the window, also before it goes into a block."""
        return True

    @property
    def runs_text_on(self) -> bool:
        """Whether rows of plain text are parts of one text, with no EOS between them and their blank lines kept."""
        return False


@dataclass(kw_only=True)
class LoraArguments(TuningArguments):
    """LoRA."""

    block_size: int | None = refused(None, _RUN_CLM)
    model_type: str | None = refused(None, _RUN_CLM)
    config_overrides: str | None = refused(None, _RUN_CLM)
    torch_dtype: str | None = refused(None, _RUN_CLM)
    preprocessing_num_workers: int | None = refused(None, _RUN_CLM)


@dataclass(kw_only=True)
class GenerateArguments(SourceArguments, InputArguments, KernelArguments):
    """Generation."""

    prompts: list[str] | None = flag(None, "instructions, questions or messages, each answered alone", positional=True)
    prompt_file: str | None = flag(
        None, "a file with a prompt on each line, or a table of prompts (default: standard input)"
    )
    instruction_column_name: str | None = flag(
        None, "the column with the prompts (default: instruction, prompt, question, messages or text)"
    )
    input_column_name: str | None = with_default(TextArguments, "input_column_name", None)
    per_device_eval_batch_size: int | None = flag(
        None, "prompts answered at a time (default: 8, or 1 from the command line)", minimum=1, aliases=("batch_size",)
    )
    compare_base: bool = flag(False, "show the base model's answer too")
    base_model: str | None = flag(None, "where the base model is, if not where the adapter or run.json says")
    input: str = flag("", "the Alpaca input, the SQL context, or a chat's system message")
    prompt_form: FormName | None = flag(
        None, "how prompts are laid out for the model (default: the form that it was trained on)"
    )
    max_new_tokens: int = flag(256, "most tokens in an answer", minimum=1)
    temperature: float = flag(0.0, "how random the sampling is; 0 always takes the likeliest token", minimum=0)
    top_p: float = flag(
        1.0, "sample only among the likeliest tokens that together have this probability", minimum=0, maximum=1
    )
    seed: int = flag(42, "seed of the sampling", minimum=0, maximum=2**32 - 1)
    json: bool = flag(False, "print a JSON line for each prompt, with prompt, text and finished")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompts and self.prompt_file is not None:
            raise UserError(f"Both --prompt_file and the prompt {self.prompts[0]!r} are given. Keep one.")


@dataclass(kw_only=True)
class LlamaDemoArguments(KernelArguments, DemoArguments):
    """Demo."""


@dataclass(kw_only=True)
class MergeArguments(SourceArguments):
    """Merging."""

    model_name_or_path: str = flag(REQUIRED, "the folder of an adapter")
    output_dir: str = flag(REQUIRED, "a new or empty folder for the merged model")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = flag(
        "auto", "the type of the merged weights; auto keeps the base model's"
    )
