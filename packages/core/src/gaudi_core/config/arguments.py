"""The flags that all recipes share. Names and defaults are optimum-habana's."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal, get_args

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.config.flags import REQUIRED, Arguments, flag, ignored, refused
from gaudi_core.config.optimizers import REFUSED, OptimizerName, OtherAdamW, PlainAdamW, SchedulerType

__all__ = ["DataArguments", "DeviceArguments", "ModelArguments", "TrainingArguments"]

Strategy = Literal["no", "steps", "epoch"]

GAUDI_ATTENTION = "gaudi_fused_sdpa"

_FUSED_ATTENTION = "fused attention always recomputes, and gets the mask that the model needs"


@dataclass(kw_only=True)
class ModelArguments(Arguments):
    """Model."""

    model_name_or_path: str = flag(REQUIRED, "Hub id or folder of the model")
    config_name: str | None = flag(None, "Hub id or folder of a config to use in place of the model's")
    model_revision: str = flag("main", "the model's branch, tag or commit on the Hub")
    cache_dir: str | None = flag(None, "where downloaded models and data sets are kept")
    token: str | None = flag(None, "Hub access token; `hf auth login` also works", secret=True)
    trust_remote_code: bool = flag(False, "run code that comes with the model")


@dataclass(kw_only=True)
class DataArguments(Arguments):
    """Data."""

    dataset_name: str | None = flag(None, "Hub id or local folder of a data set with splits")
    dataset_config_name: str | None = flag(None, "the data set's configuration")
    dataset_dir: str | None = flag(
        None, "a folder within the data set, or the folder that imagefolder or audiofolder reads"
    )
    train_split_name: str = flag("train", "split to train on, such as train+validation or train[:100]")
    eval_split_name: str = flag("validation", "split to evaluate on", aliases=("validation_split_name",))
    test_split_name: str = flag("test", "split that --do_predict scores")
    train_dir: str | None = flag(None, "folder to train on, with a subfolder for each class or with a metadata file")
    validation_dir: str | None = flag(
        None, "folder to evaluate on, with a subfolder for each class or with a metadata file"
    )
    test_dir: str | None = flag(
        None, "folder that --do_predict scores, with a subfolder for each class or with a metadata file"
    )
    train_file: str | None = flag(
        None, "table to train on: CSV, TSV, JSON, JSON Lines or Parquet; media paths are relative to it"
    )
    validation_file: str | None = flag(
        None, "file to evaluate on, in any format that --train_file takes", aliases=("eval_file",)
    )
    test_file: str | None = flag(None, "file that --do_predict scores, in any format that --train_file takes")
    encoding: str | None = flag(
        None, "the encoding of tables and text files, such as cp1250 (default: UTF-8, else detected)"
    )
    max_train_samples: int | None = flag(None, "train on at most this many rows, drawn with --seed", minimum=1)
    max_eval_samples: int | None = flag(None, "evaluate on at most this many rows", minimum=1)
    max_predict_samples: int | None = flag(None, "score at most this many rows of the test set", minimum=1)
    skip_bad_samples: bool = flag(False, "go on without faulty rows, and list them in skipped.csv")
    streaming: bool = flag(False, "read the training rows as they are needed, and not all before the first step")
    shuffle_buffer: int = flag(1000, "how many rows --streaming checks and shuffles together", minimum=1)
    dry_run: bool = flag(False, "say what the run would do. It needs no card, reads no weights and saves nothing")
    card: str | None = flag(None, "the card that --dry_run plans for: gaudi2 (default), gaudi3, or a size such as 80GB")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.card is not None and not self.dry_run:
            raise UserError("--card says what --dry_run plans for. Add --dry_run, or remove it.")
        if self.card is not None and not re.fullmatch(r"gaudi[23]|[1-9]\d{0,4}GB", self.card):
            raise UserError(f"--card takes gaudi2, gaudi3 or a size such as 80GB, got {self.card!r}.")

    def announce_ignored(self) -> None:
        super().announce_ignored()
        if "shuffle_buffer" in self.given_names() and not self.streaming:
            notice("--shuffle_buffer has no effect: without --streaming, all rows are shuffled together.")


@dataclass(kw_only=True)
class DeviceArguments(Arguments):
    """Device and precision."""

    device: Literal["auto", "hpu", "cuda", "cpu"] = flag(
        "auto", "the device to run on; auto takes a Gaudi, else a GPU, else the CPU"
    )
    use_habana: bool = flag(False, "means --device hpu; an explicit --device wins")
    use_cpu: bool = flag(False, "means --device cpu", aliases=("no_cuda",))
    gaudi_config_name: str | None = flag(
        None, "the Gaudi settings: a gaudi_config.json, its folder, a preset or a Hub id"
    )
    bf16: bool = flag(False, "compute in bf16 with autocast, and keep the weights in fp32")
    use_lazy_mode: bool | None = flag(
        None, "run in lazy mode; if false, in eager mode, unless compiling", hpu_only=True
    )
    use_hpu_graphs_for_training: bool = flag(
        False, "record the forward and backward passes as HPU graphs, and replay them", hpu_only=True
    )
    use_hpu_graphs_for_inference: bool = flag(False, "record evaluation as HPU graphs, and replay them", hpu_only=True)
    max_hpu_graphs: int | None = flag(None, "most HPU graphs to keep for inference", minimum=1, hpu_only=True)
    disable_tensor_cache_hpu_graphs: bool = flag(
        False, "save memory by letting the HPU graphs of inference free their tensors", hpu_only=True
    )
    pipelining_fwd_bwd: bool = flag(
        False, "in lazy mode, launch the forward pass before building the backward pass", hpu_only=True
    )
    torch_compile: bool | None = flag(
        None, "compile the model (default: on a Gaudi outside lazy mode, and for a long run on a CPU)"
    )
    torch_compile_backend: str | None = flag(
        None, "the backend of torch.compile: hpu_backend on a Gaudi, and by default inductor elsewhere"
    )
    use_regional_compilation: bool | None = flag(
        None, "compile block by block (default: only a deep model, or on several cards)", hpu_only=True
    )
    compile_dynamic: bool = flag(False, "compile for symbolic shapes")
    cache_size_limit: int | None = flag(None, "most times that torch.compile may compile one function", minimum=1)
    allow_unspec_int_on_nn_module: bool | None = flag(None, "set the option of this name in torch._dynamo.config")
    inline_inbuilt_nn_modules: bool | None = flag(None, "set the option of this name in torch._dynamo.config")
    max_shapes: int | None = flag(
        None,
        "pad batches to this many planned shapes (default: 4 to 17, on a Gaudi or when compiling)",
        minimum=1,
    )
    attn_implementation: Literal["eager", "sdpa", "gaudi_fused_sdpa"] | None = flag(
        None, "attention kernel (default: the device's fastest)"
    )
    use_flash_attention: bool = flag(False, "means --attn_implementation gaudi_fused_sdpa")
    sdp_on_bf16: bool = flag(False, "let PyTorch's unfused attention reduce in bf16")

    use_hpu_graphs: bool | None = ignored("use --use_hpu_graphs_for_training or --use_hpu_graphs_for_inference")
    non_blocking_data_copy: bool = flag(False, "batches are always copied without waiting", kind="ignored")
    compile_from_sec_iteration: bool | None = ignored("the model is compiled from the first step")
    use_compiled_autograd: bool | None = ignored("the backward pass is compiled with the forward pass")
    flash_attention_recompute: bool | None = ignored(_FUSED_ATTENTION)
    flash_attention_causal_mask: bool | None = ignored(_FUSED_ATTENTION)
    flash_attention_fast_softmax: bool | None = ignored("the fast softmax trains causal models only")
    half_precision_backend: str | None = ignored("mixed precision is always torch.autocast")
    minimize_memory: bool | None = ignored("it applies to fp8 layers only")

    fp16: bool = refused(False, "--bf16 gives mixed precision")
    tf32: bool = refused(False, "--bf16 gives mixed precision")
    fp8: bool = refused(False, "this recipe trains in bf16 or fp32")
    flash_attention_fp8: bool = refused(False, "attention runs in bf16 or fp32")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_habana and self.use_cpu and self._value("device") == "auto":
            raise UserError("--use_habana and --use_cpu contradict each other. Keep one, or add --device.")
        if self.use_hpu_graphs_for_training or self.use_hpu_graphs_for_inference:
            if self.use_lazy_mode is False or self.torch_compile:
                raise UserError("HPU graphs need lazy mode. Remove --use_lazy_mode False and --torch_compile, or them.")
        elif self.use_lazy_mode and self.torch_compile:
            raise UserError("--torch_compile does not work in lazy mode. Remove it or --use_lazy_mode.")

    @property
    def wanted_device(self) -> str:
        """hpu, cuda, cpu or auto."""
        given = str(self._value("device"))
        return given if given != "auto" else "hpu" if self.use_habana else "cpu" if self.use_cpu else "auto"

    @property
    def lazy(self) -> bool | None:
        """Whether the flags ask for lazy mode, or None where they leave it to `PT_HPU_LAZY_MODE`."""
        if self.use_hpu_graphs_for_training or self.use_hpu_graphs_for_inference:
            return True
        return False if self.torch_compile else self.use_lazy_mode


@dataclass(kw_only=True)
class RunArguments(Arguments):
    """What to run."""

    do_train: bool = flag(False, "train the model")
    do_eval: bool = flag(False, "evaluate the model at the end")
    do_predict: bool = flag(False, "score the final model on a test set; the metrics' names begin with test_")
    output_dir: str = flag("trainer_output", "where the model, results and checkpoints go")
    overwrite_output_dir: bool = flag(
        False, "start afresh; without this flag, the run resumes from the newest checkpoint in --output_dir"
    )
    resume_from_checkpoint: str | None = flag(None, "a checkpoint folder to go on from")
    seed: int = flag(42, "seed of everything random", minimum=0, maximum=2**32 - 1)
    data_seed: int | None = flag(None, "a separate seed for the order of the rows (default: --seed)", minimum=0)
    skip_memory_check: bool = flag(False, "start even if the memory estimate says that the job cannot fit")
    skip_step_check: bool = flag(False, "train without first checking two updates of a tiny model against the CPU")
    push_to_hub: bool = flag(False, "upload the model and its results when the run ends")


@dataclass(kw_only=True)
class HubArguments(Arguments):
    """Uploading."""

    hub_model_id: str | None = flag(
        None, "the Hub repository to upload to (default: the output folder's name)", aliases=("push_to_hub_model_id",)
    )
    hub_private_repo: bool = flag(False, "make the Hub repository private")
    hub_token: str | None = flag(None, "a Hub token that may write; `hf auth login` also works", secret=True)

    hub_strategy: str | None = ignored("the model is uploaded once, at the end")


@dataclass(kw_only=True)
class LaunchArguments(Arguments):
    """Several devices."""

    world_size: int = flag(1, "start this many processes, one for each device", minimum=1)
    hostfile: str | None = flag(
        None, "start processes on several machines, which this file lists in lines such as `HOST slots=8`"
    )
    master_port: int | None = flag(
        None, "the port on which the processes meet (default: a free one)", minimum=1, maximum=65535
    )
    use_mpi: bool = flag(False, "start the processes with mpirun, each bound to its share of the cores")
    use_deepspeed: bool = flag(False, "accepted beside --deepspeed, which alone turns DeepSpeed on")
    deepspeed: str | None = flag(None, "shard with DeepSpeed: its JSON file, or zero1, zero2 or zero3")
    fsdp: list[str] | None = flag(
        None, "shard with torch's FSDP: full_shard or auto_wrap, shard_grad_op, hybrid_shard or hybrid_shard_zero2"
    )
    fsdp_config: str | None = flag(None, "FSDP's settings, as a JSON file or as JSON")
    ddp_timeout: int = flag(1800, "seconds that a process waits for the others", minimum=1)
    local_rank: int | None = flag(
        None, "the process's number, which some launchers add; the run reads it from the environment instead"
    )
    ddp_bucket_cap_mb: int | None = flag(
        None, "size in MB of the buckets in which devices sum their gradients (default: 230)", minimum=1
    )

    distribution_strategy: Literal["ddp", "fast_ddp"] | None = ignored("gradients are always summed in buckets")
    ddp_find_unused_parameters: bool | None = ignored("an unused weight always gets a zero gradient")
    use_zero3_leaf_promotion: bool | None = ignored("ZeRO-3 always gathers a block as one")

    context_parallel_size: int = refused(1, "an example stays on one device")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_mpi and self.use_deepspeed:
            raise UserError("--use_mpi and --use_deepspeed name two launchers. Keep one; --deepspeed works with both.")

    @property
    def starts_ranks(self) -> bool:
        return self.world_size > 1 or bool(self.hostfile) or self.use_mpi


@dataclass(kw_only=True)
class BatchArguments(Arguments):
    """Batches."""

    per_device_train_batch_size: int = flag(8, "rows in a training batch", minimum=1)
    per_device_eval_batch_size: int = flag(8, "rows in an evaluation batch", minimum=1)
    gradient_accumulation_steps: int = flag(1, "batches whose gradients add up to one update", minimum=1)
    auto_find_batch_size: bool = flag(False, "if batches do not fit in memory, split each update into smaller ones")
    gradient_checkpointing: bool = flag(False, "save memory by recomputing each block in the backward pass")
    group_by_length: bool = flag(False, "put rows of similar length in the same update")
    dataloader_drop_last: bool = flag(False, "leave out each epoch's last, short training batch")
    dataloader_num_workers: int = flag(0, "threads that prepare batches; there is always at least one", minimum=0)

    length_column_name: str | None = ignored("lengths are measured from the data")
    remove_unused_columns: bool | None = ignored("only the columns that the recipe needs are read")
    dataloader_pin_memory: bool | None = ignored("batches are pinned where the device gains by it")
    eval_accumulation_steps: int | None = ignored("evaluation outputs never pile up on the device")

    _asked_batch_size = 0

    @property
    def asked_batch_size(self) -> int:
        """Before `split_batches`."""
        return self._asked_batch_size or self.per_device_train_batch_size

    def smaller_batch_sizes(self) -> list[int]:
        """Those that leave an update its rows, largest first."""
        size = self.per_device_train_batch_size
        return [each for each in range(size - 1, 0, -1) if size * self.gradient_accumulation_steps % each == 0]

    def split_batches(self, size: int) -> None:
        """Trade batch size for accumulation."""
        self._asked_batch_size = self.asked_batch_size
        self.gradient_accumulation_steps = self.per_device_train_batch_size * self.gradient_accumulation_steps // size
        self.per_device_train_batch_size = size

    def memory_advice(self) -> str:
        """For a run that has run out of memory."""
        smaller = "Add --auto_find_batch_size"
        if self.auto_find_batch_size or getattr(self, "deepspeed", None):
            smaller = "Trade --per_device_train_batch_size for --gradient_accumulation_steps"
        cures = [smaller] * (self.per_device_train_batch_size > 1)
        cures += ["add --gradient_checkpointing"] * (not self.gradient_checkpointing)
        text = ", or ".join([*cures, "shard the model over more devices"])
        return f"{text[0].upper()}{text[1:]}. If it was evaluating, lower --per_device_eval_batch_size."


@dataclass(kw_only=True)
class OptimizerArguments(Arguments):
    """Optimizer and schedule."""

    num_train_epochs: float = flag(3.0, "passes over the training data", minimum=0)
    max_steps: int = flag(-1, "updates to make; if positive, it wins over --num_train_epochs")
    learning_rate: float = flag(5e-5, "peak learning rate", minimum=0)
    lr_scheduler_type: SchedulerType = flag("linear", "how the learning rate changes after warm-up")
    lr_scheduler_kwargs: dict[str, Any] | str | None = flag(
        None, 'settings of the learning rate schedule, as JSON such as {"min_lr": 1e-6}'
    )
    warmup_steps: float = flag(0, "updates of linear warm-up; below 1, a share of all updates", minimum=0)
    warmup_ratio: float = flag(0, "warm-up as a share of all updates; --warmup_steps wins", minimum=0, maximum=1)
    optim: OptimizerName = flag("adamw_torch", "the optimizer; every kind of AdamW runs as the device's own AdamW")
    optim_args: str | None = flag(None, "settings of the optimizer, such as momentum=0.9,nesterov=true")
    weight_decay: float = flag(0, "weight decay of all weights but biases and norms", minimum=0)
    adam_beta1: float = flag(0.9, "AdamW's first beta", minimum=0, maximum=0.999999)
    adam_beta2: float = flag(0.999, "AdamW's second beta", minimum=0, maximum=0.999999)
    adam_epsilon: float = flag(1e-6, "AdamW's epsilon", minimum=0)
    max_grad_norm: float = flag(1.0, "clip the gradient to this L2 norm; 0 turns clipping off", minimum=0)

    def __post_init__(self) -> None:
        for pattern, reason in REFUSED.items():
            if re.search(pattern, str(self.optim)):
                raise UserError(
                    f"--optim {self.optim} is not supported: {reason}. Choose another, such as adamw_torch."
                )
        super().__post_init__()
        self.lr_scheduler_kwargs = self.scheduler_options() or None
        self.optimizer_options()

    @property
    def uses_adamw(self) -> bool:
        return self.optim in get_args(PlainAdamW) + get_args(OtherAdamW)

    def scheduler_options(self) -> dict[str, Any]:
        given = self.lr_scheduler_kwargs or {}
        try:
            options = json.loads(given if isinstance(given, str) else json.dumps(given))
        except (ValueError, TypeError):
            options = None
        if not isinstance(options, dict):
            raise UserError(f"""--lr_scheduler_kwargs must be JSON such as '{{"min_lr": 1e-6}}', got {given!r}.""")
        return options

    def optimizer_options(self) -> dict[str, str]:
        pairs = [each.split("=") for each in self.optim_args.replace(" ", "").split(",")] if self.optim_args else []
        if any(len(pair) != 2 for pair in pairs):
            raise UserError(f"--optim_args must be of the form momentum=0.9,nesterov=true, got {self.optim_args!r}.")
        return {pair[0]: pair[1] for pair in pairs}

    def announce_ignored(self) -> None:
        super().announce_ignored()
        if self.optim in get_args(OtherAdamW):
            notice(f"--optim {self.optim} means the device's AdamW, whose state is not paged or quantized.")
        if self.uses_adamw and self.optim_args:
            notice("--optim_args has no effect on AdamW, which takes --adam_beta1, --adam_beta2 and --adam_epsilon.")


@dataclass(kw_only=True)
class CheckpointArguments(Arguments):
    """Evaluation and checkpoints."""

    eval_strategy: Strategy = flag("no", "when to evaluate during training", aliases=("evaluation_strategy",))
    eval_steps: float | None = flag(None, "updates between evaluations (default: --logging_steps)", minimum=0)
    eval_delay: float = flag(
        0, "wait this long before the first evaluation, in epochs or updates as --eval_strategy counts", minimum=0
    )
    eval_on_start: bool = flag(False, "also evaluate before the first update")
    save_strategy: Literal["no", "steps", "epoch", "best"] = flag("steps", "when to write a checkpoint")
    save_steps: float = flag(500, "updates between checkpoints; 0 saves at the end only", minimum=0)
    save_total_limit: int | None = flag(None, "checkpoints to keep; the best and the newest always stay", minimum=0)
    save_only_model: bool = flag(False, "leave the optimizer out of checkpoints, which then cannot resume")
    load_best_model_at_end: bool = flag(False, "end with the weights that evaluated best")
    metric_for_best_model: str = flag("loss", "the metric that decides which model is best")
    greater_is_better: bool | None = flag(
        None,
        "whether a higher --metric_for_best_model is better (default: true, except for loss, wer, cer, perplexity, "
        "mse, rmse and mae)",
    )
    save_last_ckpt: bool = flag(False, "write a checkpoint after the last update, whatever --save_strategy says")

    save_safetensors: bool | None = ignored("tensors are always saved as safetensors")


@dataclass(kw_only=True)
class ReportArguments(Arguments):
    """Logging and profiling."""

    logging_strategy: Strategy = flag("steps", "when to read the loss from the device and log it")
    logging_steps: float = flag(
        500,
        "updates between log lines; below 1, a share of all updates. A command lowers the default in a short run",
        minimum=0,
    )
    logging_first_step: bool = flag(False, "also log the first update")
    report_to: list[str] | None = flag(
        None,
        "where to log: tensorboard (the default, if installed), any transformers tracker such as wandb, all or none",
    )
    run_name: str | None = flag(None, "the run's name in trackers such as wandb and mlflow")
    logging_dir: str | None = flag(None, "TensorBoard's folder (default: runs/ in --output_dir)")
    disable_tqdm: bool = flag(False, "show no progress bar")
    throughput_warmup_steps: int = flag(
        0, "leave this many first updates or batches out of the reported speeds", minimum=0
    )
    adjust_throughput: bool = flag(False, "leave logging, evaluation and saving out of the reported training speeds")
    include_tokens_per_second: bool = flag(False, "also report train_tokens_per_second and eval_tokens_per_second")
    profiling_warmup_steps: int = flag(0, "updates before the profiler starts", minimum=0)
    profiling_steps: int = flag(0, "updates to profile, into profile/ in --output_dir", minimum=0)
    profiling_warmup_steps_eval: int = flag(0, "evaluation batches before the profiler starts", minimum=0)
    profiling_steps_eval: int = flag(0, "evaluation batches to profile", minimum=0)
    profiling_record_shapes: bool = flag(True, "record tensor shapes in the profile")
    profiling_with_stack: bool = flag(False, "record source lines in the profile")

    logging_nan_inf_filter: bool | None = ignored("an update that is not finite is always discarded, on the device")
    log_level: str | None = ignored("there is one level of messages")


@dataclass(kw_only=True)
class TrainingArguments(
    RunArguments,
    HubArguments,
    BatchArguments,
    OptimizerArguments,
    CheckpointArguments,
    ReportArguments,
    DeviceArguments,
    LaunchArguments,
):
    """Device and precision.

    That title is for the flags declared here. With its bases, this class has every flag that the trainer reads.
    """

    fp16: bool = flag(False, "train in fp16 with a loss scale; it needs --deepspeed")
    cuda_graphs: bool = flag(False, "replay each update as CUDA graphs, on one GPU; not yet tried on a GPU")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fp16 and not self.deepspeed:
            raise UserError("--fp16 is not supported without --deepspeed, which scales the loss. Use --bf16.")
        if self.auto_find_batch_size and self.deepspeed:
            raise UserError("--auto_find_batch_size cannot change the batch size that --deepspeed fixes. Remove it.")
        self.do_eval = self.do_eval or self.eval_on_start or self.eval_strategy != "no"
        for name in ("logging_steps", "eval_steps", "save_steps", "warmup_steps"):
            value = getattr(self, name) or 0
            if value > 1 and value != int(value):
                raise UserError(f"--{name} must be a whole number or a share below 1, got {value}.")
        if self.max_steps <= 0 and self.num_train_epochs == 0:
            raise UserError("--num_train_epochs is 0, so nothing would be trained. Raise it, or give --max_steps.")
        if self.eval_strategy == "steps" and not (self.eval_steps or self.logging_steps):
            raise UserError("--eval_strategy steps needs --eval_steps above 0.")
        if self.save_strategy == "best" and self.eval_strategy == "no":
            raise UserError("--save_strategy best needs evaluations to compare. Add --eval_strategy epoch or steps.")
