"""The flags of `sft` and `dpo`: those of `lora`, and those of optimum-habana's run_clm.py, sft.py and dpo.py."""

from dataclasses import dataclass

from gaudi_core.common.errors import UserError
from gaudi_core.config.flags import flag, ignored, refused, with_default
from gaudi_core.config.optimizers import OptimizerName
from gaudi_llm.arguments import ADAPTER_FLAGS, TuningArguments

_ONE_PROCESS = "rows are tokenised in one process, on all its cores"
_NO_PADDING = "rows are never padded to the window"
_AT_ONCE = "all rows are joined at once, or with --streaming those of a --shuffle_buffer"
_NO_SIDES = "a pair has a prompt, a chosen answer and a rejected one"


@dataclass(kw_only=True)
class _TrlArguments(TuningArguments):
    """Method."""

    use_peft: bool | None = None
    max_seq_length: int = flag(1024, "most tokens in a row; a longer row is cut", minimum=2, aliases=("max_length",))
    tokenizer_name: str | None = flag(
        None, "Hub id or folder of a tokenizer to use in place of the model's", aliases=("tokenizer_name_or_path",)
    )
    dataset_dir: str | None = flag(None, "a folder within the data set", aliases=("subset",))
    train_split_name: str = flag(
        "train", "split to train on, such as train+validation or train[:100]", aliases=("split",)
    )
    optim: OptimizerName = flag(
        "adamw_torch", "the optimizer; every kind of AdamW runs as the device's own AdamW", aliases=("optimizer_type",)
    )

    num_workers: int | None = ignored(_ONE_PROCESS, aliases=("preprocessing_num_workers", "dataset_num_proc"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset_dir in ("", "None"):  # how sft.py's commands say that there is none
            self.dataset_dir = None


@dataclass(kw_only=True)
class SftArguments(_TrlArguments):
    """Supervised fine-tuning."""

    use_peft: bool | None = flag(None, "train an adapter, not all weights (default: if an adapter's flag is given)")
    model_name_or_path: str = flag("", "Hub id or folder of the model; without it, the weights start at random")
    model_type: str | None = flag(None, "the family whose default config to use, if there is no model or --config_name")
    config_overrides: str | None = flag(
        None, "changes to the config of a model that starts at random, such as n_layer=2,n_embd=64"
    )
    train_on_inputs: bool = flag(None, "score the prompts too (default: only the answers, or all of a plain text)")
    block_size: int | None = flag(None, "join whole rows into blocks of this size; plain text gets no EOS", minimum=2)
    packing: bool = flag(False, "join whole rows, each with its EOS, into blocks of --max_seq_length")
    text_column_name: str | None = flag(None, "train on this column as plain text", aliases=("dataset_text_field",))
    validation_split_percentage: int = with_default(TuningArguments, "validation_split_percentage", 5)
    size_valid_set: int | None = flag(
        None, "evaluate on this many first training rows, in place of --validation_split_percentage", minimum=1
    )

    torch_dtype: str | None = ignored("trained weights are fp32, and --bf16 computes in bf16")
    num_buckets: int | None = ignored("--max_shapes says how many shapes are planned")
    pad_max: bool | None = ignored(_NO_PADDING)
    dataset_batch_size: int | None = ignored(_ONE_PROCESS)
    num_of_sequences: int | None = ignored(_AT_ONCE)
    chars_per_token: float | None = ignored(_AT_ONCE)
    eval_packing: bool | None = ignored("evaluation rows are joined whenever training rows are")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block_size and self.max_seq_length not in (self.block_size, type(self).max_seq_length):
            raise UserError("--block_size and --max_seq_length give two sizes for a block. Keep one.")
        self.max_seq_length = self.block_size or self.max_seq_length
        self.dataset_concatenation |= not self.cuts_rows
        if self.model_name_or_path:
            if given := [name for name in ("model_type", "config_overrides") if getattr(self, name)]:
                raise UserError(f"--{given[0]} is for a start at random. Remove it or --model_name_or_path.")
        elif bool(self.config_name) == bool(self.model_type):
            raise UserError("Give --model_name_or_path or, to start at random, one of --config_name and --model_type.")
        elif not (self.tokenizer_name and self.do_train):
            raise UserError("A model that starts at random needs --tokenizer_name and --do_train.")

    @property
    def uses_adapter(self) -> bool:
        return bool(ADAPTER_FLAGS & self.given_names()) if self.use_peft is None else self.use_peft

    @property
    def cuts_rows(self) -> bool:
        return not (self.block_size or self.packing)

    @property
    def runs_text_on(self) -> bool:
        return bool(self.block_size) and not self.packing


@dataclass(kw_only=True)
class DpoArguments(_TrlArguments):
    """Preference tuning."""

    use_peft: bool | None = flag(True, "train an adapter; if false, all weights")
    beta: float = flag(
        0.1, "DPO's beta; the higher it is, the closer the model stays to the one that it began as", minimum=0
    )
    max_prompt_length: int | None = flag(
        None, "most tokens in a prompt; a longer prompt loses its beginning", minimum=1
    )
    disable_dropout: bool = flag(True, "turn off the model's own dropout, which the reference model does not have")
    lora_dropout: float = with_default(TuningArguments, "lora_dropout", 0.0)
    chat_prompt: bool = flag(False, "put a prompt and answers that are text in the tokenizer's chat template")
    instruction_column_name: str | None = flag(None, "the prompt's column (default: prompt, question or instruction)")

    ignore_bias_buffers: bool | None = ignored("buffers never take part in the exchange of gradients")
    gradient_checkpointing_use_reentrant: bool | None = ignored("checkpointing is never reentrant")
    log_freq: int | None = ignored("--logging_steps says how often to log")
    precompute_ref_log_probs: bool | None = ignored("the reference is always scored before training")

    sanity_check: bool = refused(False, "--max_train_samples 1000 trains on a few rows")
    train_on_inputs: bool = refused(False, "only the answers are compared")
    dataset_concatenation: bool = refused(False, "a pair must see no other")
    neftune_noise_alpha: float = refused(0, "the reference has no noise")
    sql_prompt: bool = refused(False, _NO_SIDES)
    input_column_name: str | None = refused(None, _NO_SIDES)
    output_column_name: str | None = refused(None, _NO_SIDES)
    text_column_name: str | None = refused(None, _NO_SIDES)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.beta:
            raise UserError("With --beta 0 every gradient is zero. Usual values are 0.01 to 0.5.")

    @property
    def uses_adapter(self) -> bool:
        return bool(self.use_peft)
