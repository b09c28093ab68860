"""On a Gaudi: run doctor and optimum-habana's published jobs in compile and lazy mode, and write one file to send."""

import argparse
import subprocess
import sys
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path

MODES = {"compile": "--torch_compile", "lazy": "--use_lazy_mode"}
_SHARED = "--do_train --do_eval --throughput_warmup_steps 3 --logging_steps 10 --save_strategy no --report_to none"
_CIFAR = """gaudi_vision classify --dataset_name uoft-cs/cifar10 --num_train_epochs 1 --per_device_eval_batch_size 64
    --seed 1337 --non_blocking_data_copy"""
_PIPELINED = "--pipelining_fwd_bwd --use_hpu_graphs_for_inference"
_GRAPHS = "--use_hpu_graphs_for_training --use_hpu_graphs_for_inference"
JOBS = {
    "vit": (
        f"""{_CIFAR} --gaudi_config_name Habana/vit --model_name_or_path google/vit-base-patch16-224-in21k
        --learning_rate 3e-5 --per_device_train_batch_size 128""",
        _PIPELINED,
    ),
    "swin": (
        f"""{_CIFAR} --gaudi_config_name Habana/swin --model_name_or_path microsoft/swin-base-patch4-window7-224-in22k
        --learning_rate 6e-5 --per_device_train_batch_size 160""",
        _PIPELINED,
    ),
    "llama": (
        """gaudi_llm lora --bf16 --model_name_or_path huggyllama/llama-7b --dataset_name databricks/databricks-dolly-15k
        --dataset_concatenation --max_seq_length 512 --validation_split_percentage 20 --lora_dropout 0.1
        --max_steps 100 --learning_rate 2e-4 --lr_scheduler_type constant --per_device_train_batch_size 16""",
        "",
    ),
    "keywords": (
        """gaudi_audio classify --gaudi_config_name Habana/wav2vec2 --model_name_or_path facebook/wav2vec2-base
        --dataset_name regisss/superb_ks --num_train_epochs 5 --learning_rate 3e-5 --warmup_ratio 0.1
        --per_device_train_batch_size 256 --max_length_seconds 1""",
        _GRAPHS,
    ),
    "speech": (
        """gaudi_audio asr --world_size 8 --gaudi_config_name Habana/wav2vec2
        --model_name_or_path facebook/wav2vec2-large-lv60 --dataset_name regisss/librispeech_asr_for_optimum_habana_ci
        --dataset_config_name clean --train_split_name train.100 --eval_split_name validation --num_train_epochs 2
        --learning_rate 4e-4 --warmup_steps 500 --per_device_train_batch_size 8 --chars_to_ignore '""",
        _GRAPHS,
    ),
}
"""Each job's words, and those that it adds in lazy mode."""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bench.hardware", description=__doc__)
    on_one_card = [name for name, (words, _) in JOBS.items() if "--world_size" not in words]
    parser.add_argument("--jobs", nargs="*", choices=list(JOBS), default=on_one_card, help="speech needs eight cards")
    parser.add_argument("--modes", nargs="+", choices=list(MODES), default=list(MODES))
    parser.add_argument("--output_dir", type=Path, default=Path("check"), help="default: check")
    return parser


def commands(jobs: Sequence[str], mode: str, folder: Path) -> dict[str, list[str]]:
    """What follows `python -m`, by the name of its log."""
    device = ["--use_habana", MODES[mode]]
    found = {f"doctor-{mode}": ["gaudi_core", "doctor", "--bf16", *device]}
    for job in jobs:
        (words, when_lazy), name = JOBS[job], f"{job}-{mode}"
        found[name] = f"{words} {_SHARED} {when_lazy * (mode == 'lazy')} --overwrite_output_dir".split()
        found[name] += [*device, "--output_dir", str(folder / name)]
    return found


def main(words: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(words)
    folder, codes, summary = args.output_dir, {}, []
    folder.mkdir(parents=True, exist_ok=True)

    def run(name: str, command: list[str]) -> None:
        """A failure is a result too, so the check goes on."""
        print(f"Running {name}; its output is in {folder / name}.log", file=sys.stderr, flush=True)
        started = time.perf_counter()
        with (folder / f"{name}.log").open("wb") as log:
            codes[name] = subprocess.call([sys.executable, "-m", *command], stdout=log, stderr=log)
        outcome = f"FAILED with exit code {codes[name]}" if codes[name] else "ok"
        summary.append(f"{name}: {outcome}, after {time.perf_counter() - started:.0f} s")

    for mode in args.modes:
        for name, command in commands(args.jobs, mode, folder).items():
            run(name, command)
    if finished := [str(folder / name) for name, code in codes.items() if not code and not name.startswith("doctor")]:
        run("report", ["gaudi_report", "html", *finished, "--output", str(folder / "report.html")])

    with zipfile.ZipFile(target := folder / "gaudi-check.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("summary.txt", "\n".join(summary) + "\n")
        for name in [f"{name}.log" for name in codes] + ["report.html"] * (codes.get("report") == 0):
            archive.write(folder / name, name)
    print(*summary, f"Attach {target} to an issue.", sep="\n")
    return int(any(codes.values()))


if __name__ == "__main__":
    sys.exit(main())
