"""Running commands on several ranks. Imports take most of a tiny run, so one launch may run many commands.

As a module, it runs in each rank the commands that a JSON file lists.
"""

import importlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import warm

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def environment(**variables):
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    programs = os.pathsep.join([str(BIN), os.environ["PATH"]])
    return os.environ | {"PYTHONPATH": paths, "PATH": programs, "OMP_NUM_THREADS": "1"} | variables


def run(words, folder, code=0, **variables):
    folder.mkdir(parents=True, exist_ok=True)
    words, variables = list(map(str, words)), environment(**variables)
    result = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True, timeout=900)
    assert result.returncode == code, result.stderr.partition("Sending process")[0][-5000:]
    return result


def launcher(kind, ranks):
    """What comes before a module's name."""
    from gaudi_core.runtime.world import free_port

    port = f"--master_port={free_port()}"
    if kind == "deepspeed":
        return ["deepspeed", "--num_nodes", 1, "--num_gpus", ranks, port, "--module"]
    return [BIN / "torchrun", f"--nproc_per_node={ranks}", port, "-m"]


def run_ranks(folder, commands, ranks=2):
    """Each of `commands`, as for `listed`, on ranks that have done their imports. Returns the first rank's result."""
    from gaudi_core.runtime.world import World, free_port

    words, port = warm.command([sys.executable, "-m", *listed(folder, commands)]), str(free_port())
    places = [World(rank, ranks, rank, ranks).variables() for rank in range(ranks)]
    with ThreadPoolExecutor(ranks) as pool:
        first, *_ = pool.map(lambda place: run(words, folder, MASTER_PORT=port, **place), places)
    return first


def listed(folder, commands):
    """The words, after a launcher's, that run each of `{output folder: command}`. Later flags win."""
    folder.mkdir(parents=True, exist_ok=True)
    words = [[*map(str, command), f"--output_dir={folder / name}"] for name, command in commands.items()]
    (folder / "commands.json").write_text(json.dumps(words))
    return [__spec__.name, folder / "commands.json"]


def run_here(command, output_dir):
    program, *words = map(str, command)
    assert importlib.import_module(f"{program.replace('-', '_')}.cli").main([*words, f"--output_dir={output_dir}"]) == 0


def zero_file(kind):
    """The settings of the DeepSpeed files that people use: W2 and W3 for Wav2Vec2, and L3 for Llama 2 70B."""
    batch = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"], "auto")
    gathers = {"stage3_gather_16bit_weights_on_model_save": True}
    if kind == "L3":
        return batch | {
            "gradient_clipping": 1.0,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": 3, "overlap_comm": False, "contiguous_gradients": False, **gathers},
            "steps_per_print": 64,
            "timers": {"throughput": {"enabled": True, "synchronized": False}},
        }
    offload = {"device": "cpu", "pin_memory": True}
    zero = {"stage": int(kind[1]), "offload_optimizer": offload, "overlap_comm": True, "contiguous_gradients": True}
    if kind == "W2":
        zero |= {"allgather_partitions": True, "reduce_scatter": True, "find_unused_parameters": True}
        zero |= {"allgather_bucket_size": 2e8, "reduce_bucket_size": 2e8}
    else:
        zero |= dict.fromkeys(["reduce_bucket_size", "stage3_prefetch_bucket_size"], "auto")
        zero |= dict.fromkeys(["sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"], 1e9)
        zero |= {"offload_param": offload, "stage3_param_persistence_threshold": "auto", **gathers}
    scale = {
        "loss_scale": 0,
        "loss_scale_window": 1000,
        "initial_scale_power": 16,
        "hysteresis": 2,
        "min_loss_scale": 1,
    }
    warmup = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
    return batch | {
        "gradient_clipping": "auto",
        "fp16": {"enabled": "auto", **scale},
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
        "scheduler": {"type": "WarmupLR", "params": warmup},
        "zero_optimization": zero,
        "steps_per_print": 2000,
        "wall_clock_breakdown": False,
    }


def fsdp_file(**changes):
    """The settings that optimum-habana's FSDP commands use."""
    settings = dict.fromkeys(["forward_prefetch", "offload_params", "activation_checkpointing"], False)
    settings |= dict.fromkeys(["sync_module_states", "use_orig_params", "cpu_ram_efficient_loading"], True)
    settings |= {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "backward_prefetch": "BACKWARD_PRE"}
    settings |= {"sharding_strategy": 1, "state_dict_type": "FULL_STATE_DICT"} | changes
    return {f"fsdp_{key}": value for key, value in settings.items()} | {
        "transformer_layer_cls_to_wrap": "GaudiLlamaDecoderLayer"
    }


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


if __name__ == "__main__":
    for program, *words in json.loads(Path(sys.argv[-1]).read_text()):
        print("Running", words[-1], file=sys.stderr)
        if code := importlib.import_module(f"{program.replace('-', '_')}.cli").main(words):
            sys.exit(code)
