"""The fields of transformers' and optimum-habana's arguments that have no effect here, or are not supported."""

from dataclasses import dataclass
from typing import Any

from gaudi_core.config.flags import Arguments, flag, refused

_THREADS = "batches are prepared by threads, ahead of time and in order"
_BUCKETS = "gradients are always summed in buckets, over the device's own backend"
_BY_BLOCK = "the model is always sharded block by block"
_RECOMPUTE = "each block is recomputed whole, in the way that suits the device"
_LIGER = "the model's own layers run"
_PRECISION = "evaluation runs in the precision of training"
_AUTOCAST = "mixed precision is always torch.autocast"
_TPU = "it is for TPUs"


def _idle(default: Any, reason: str) -> Any:
    """With transformers' default, which a script may read or pass, and which is not announced."""
    return flag(default, reason, kind="ignored")


@dataclass(kw_only=True)
class IdleArguments(Arguments):
    """Known from transformers."""

    activation_checkpointing_kwargs: dict[str, Any] | str | None = _idle(None, _RECOMPUTE)
    gradient_checkpointing_kwargs: dict[str, Any] | str | None = _idle(None, _RECOMPUTE)
    bf16_full_eval: bool = _idle(False, _PRECISION)
    fp16_full_eval: bool = _idle(False, _PRECISION)
    fp16_backend: str = _idle("auto", _AUTOCAST)
    fp16_opt_level: str = _idle("O1", _AUTOCAST)
    dataloader_in_order: bool = _idle(True, _THREADS)
    dataloader_multiprocessing_context: str | None = _idle(None, _THREADS)
    dataloader_persistent_workers: bool = _idle(False, _THREADS)
    dataloader_prefetch_factor: int | None = _idle(None, _THREADS)
    ddp_backend: str | None = _idle(None, _BUCKETS)
    ddp_static_graph: bool | None = _idle(None, _BUCKETS)
    ddp_broadcast_buffers: bool | None = _idle(None, "buffers are not sent in each step")
    fsdp_min_num_params: int = _idle(0, _BY_BLOCK)
    fsdp_transformer_layer_cls_to_wrap: str | None = _idle(None, _BY_BLOCK)
    enable_jit_checkpoint: bool = _idle(False, "SIGTERM always ends training with a checkpoint")
    eval_use_gather_object: bool = _idle(False, "predictions are always gathered on the host")
    hub_always_push: bool = _idle(False, "the model is uploaded once, at the end")
    ignore_eos: bool = _idle(True, "generation ends where the generation config says")
    include_num_input_tokens_seen: str | None = _idle("no", "--include_tokens_per_second counts tokens")
    jit_mode_eval: bool = _idle(False, "evaluation is compiled or replayed as the device's flags say")
    liger_kernel_config: dict[str, Any] | str | None = _idle(None, _LIGER)
    use_liger_kernel: bool = _idle(False, _LIGER)
    use_ipex: bool = _idle(False, _LIGER)
    log_on_each_node: bool = _idle(True, "the first process logs for all")
    ray_scope: str = _idle("last", "there is no search for hyperparameters")
    skip_memory_metrics: bool = _idle(True, "the device's memory is always reported")
    torch_compile_mode: str | None = _idle(None, "the backend's default mode runs")
    torch_empty_cache_steps: int | None = _idle(None, "static steps reuse their memory")
    use_cache: bool = _idle(False, "training keeps no cache, and generation follows the generation config")
    use_legacy_prediction_loop: bool = _idle(False, "there is one evaluation loop")

    accelerator_config: dict[str, Any] | str | None = refused(None, "accelerate does not run the loop")
    parallelism_config: str | None = refused(None, "--deepspeed and --fsdp shard a model")
    mp_parameters: str = refused("", "it is for SageMaker")
    adafactor: bool = refused(False, "--optim adafactor has replaced it")
    average_tokens_across_devices: bool = refused(True, "the loss is always the mean over all processes' labels")
    batch_eval_metrics: bool = refused(False, "compute_metrics gets all rows; preprocess_logits_for_metrics cuts them")
    debug: str = refused("", "transformers' debugging hooks read from the device in every layer")
    full_determinism: bool = refused(False, "call transformers.enable_full_determinism in the script")
    hub_revision: str | None = refused(None, "uploads go to the main branch")
    push_to_hub_organization: str | None = refused(None, "--hub_model_id ORGANIZATION/NAME has replaced it")
    push_to_hub_token: str | None = refused(None, "--hub_token has replaced it", secret=True)
    ignore_data_skip: bool = refused(False, "a resumed run goes on with the rows that it has not seen")
    neftune_noise_alpha: float | None = refused(None, "no noise is added to the embeddings")
    optim_target_modules: str | None = refused(None, "it is for GaLore and APOLLO, which are not offered")
    past_index: int = refused(-1, "no state is carried from batch to batch")
    per_gpu_train_batch_size: int | None = refused(None, "--per_device_train_batch_size has replaced it")
    per_gpu_eval_batch_size: int | None = refused(None, "--per_device_eval_batch_size has replaced it")
    save_on_each_node: bool = refused(False, "the first process saves, to a folder that all machines share")
    torchdynamo: str | None = refused(None, "--torch_compile_backend has replaced it")
    tpu_metrics_debug: bool = refused(False, _TPU)
    tpu_num_cores: int | None = refused(None, _TPU)
    use_mps_device: bool = refused(False, "the devices are hpu, cuda and cpu")
