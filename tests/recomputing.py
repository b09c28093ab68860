"""Whether a block that ZeRO-3 shards, and that is compiled, recomputes with the dropout masks that it first drew."""

import torch

from tests.support import Output


def with_and_without(model, instructions):
    words = ["gaudi-llm", "lora", "--model_name", model, "--train_file", instructions / "train.json", "--use_habana"]
    words += ["--do_train", "--max_steps=3", "--learning_rate=1e-2", "--lora_dropout=0.3", "--max_shapes=1"]
    words += ["--report_to=none", "--per_device_train_batch_size=2", "--save_strategy=no", "--deepspeed=zero3"]
    return {"kept": words, "recomputed": [*words, "--gradient_checkpointing"]}


def assert_same_adapters(folder, simulation):
    assert (simulation.report["mode"], simulation.report["doubts"]) == ("compile", [])
    kept, recomputed = (Output(folder / name).weights for name in ("kept", "recomputed"))
    # These start at zero, so they are all that the updates made of them.
    first, second = (torch.cat([each[key].flatten() for key in kept if "lora_B" in key]) for each in (kept, recomputed))
    print("Their distance:", distance := (first - second).norm() / first.norm())
    assert distance <= 0.02
