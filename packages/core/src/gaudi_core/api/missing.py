"""What optimum-habana has and we do not, with what to do instead. An `ImportError` lets a guarded import go on."""

import re

_STOCK = "Use transformers' own class or function, which GaudiTrainer fits to the device, and remove any patching"
_SENTENCES = "Train the model's transformers module with GaudiTrainer and a compute_loss of your own"
_LAUNCH = "Start the script with torchrun or mpirun, and shard it with the deepspeed or fsdp argument"
# Patterns of the path after `gaudi_core.`. The first that matches counts.
_CURES = {
    r"peft": "PEFT's own layers run as they are. Remove the import and the lines that patch them",
    r"transformers\.trainer\._is_peft_model": "Use isinstance(model, peft.PeftModel)",
    r"transformers\.|checkpoint_utils": _STOCK,
    r"trl": "The commands gaudi-llm sft and gaudi-llm dpo take the flags of TRL's trainers",
    r"diffusers|quantization|AutoAWQ": "gaudi_core only fine-tunes transformers models, in bf16 or fp32",
    r"sentence_transformers|SentenceTransformer": _SENTENCES,
    r"accelerate": "Use GaudiTrainer, or accelerate's own Accelerator for a loop of your own",
    r"distributed|parallel_state": _LAUNCH,
    r"utils\.HabanaProfile": "Use the profiling_steps argument, or torch.profiler",
    r"utils\.HabanaGenerationTime": "Use time.perf_counter",
    r"utils\.(get_hpu_memory_stats|to_gb_rounded)": "Use torch.hpu.memory_stats, or the trainer's metrics",
    r"utils\.speed_metrics": "Use transformers.trainer_utils.speed_metrics",
    r"utils\.(check_|get_)": "Ask torch.hpu, or run gaudi-core doctor, which shows the cards and the versions",
    r"utils\.": "It has set_seed, warn0 and check_optimum_habana_min_version",
    r"Gaudi": _STOCK,
}
# Other names get the AttributeError that hasattr and pickle expect of any module.
_THEIR_NAMES = r"""(?x) _?[Gg]audi | Habana | SentenceTransformer | Distributed | FastDDP | _is_peft_model
    | speed_metrics | apply_zero3 | to_gb_rounded | to_device_dtype
    | (check|get)_(habana|hpu|synapse|driver|device)_"""


def explain_module(path: str) -> None:
    """Raise if optimum-habana has something at `path`."""
    if cure := next((cure for pattern, cure in _CURES.items() if re.match(pattern, path)), None):
        raise ModuleNotFoundError(f"gaudi_core does not have optimum-habana's {path}. {cure}.")


def explain_name(module: str, name: str) -> None:
    if re.match(_THEIR_NAMES, name):
        explain_module(f"{module}.{name}".lstrip("."))
