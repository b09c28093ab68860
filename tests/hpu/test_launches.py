"""What an update launches, computes and exchanges on the simulated Gaudi. The budgets hold the counts themselves."""

import json

import numpy as np
import pytest

from gaudi_core.runtime.world import World, free_port
from tests.llamas import write_rows
from tests.simulation import AROUND_THE_MODEL, MODES, SIXTY_STEPS, simulated, static_faults
from tests.support import NO_DROPOUT, assert_same_run, thorough, tiny_config, write_model, write_sounds

pytestmark = simulated

TAIL = [*SIXTY_STEPS, "--use_lazy_mode", "--per_device_train_batch_size=16", "--save_strategy=no", "--max_steps=30"]


@pytest.mark.thorough
def test_a_long_tail_of_text_costs_little_more_than_even_rows(lora_on_hpu, tmp_path):
    """The default window cuts the long rows to 512 tokens. Uncut, their own scores would be more than the limit."""
    rng, runs = np.random.default_rng(0), []
    for name, lengths in {"tail": [1000] + [30] * 19, "even": [78, 79] * 10}.items():
        rows = [{"text": "".join(rng.choice([" red", " cat", " dog"], size - 1))} for size in lengths * 25]
        write_rows(tmp_path / name / "train.json", rows[:480])
        write_rows(tmp_path / name / "test.json", rows[480:])
        runs.append(lora_on_hpu(f"run-{name}", *TAIL, "--share_prefixes=False", data=tmp_path / name))
    (tail, output), (even, even_output) = (run() for run in runs)
    assert even_output.json("trainer_state.json")["num_input_tokens_seen"] == 24 * (1000 + 19 * 30)
    assert static_faults(tail) == []
    tail_flops, even_flops = (sum(step["matrix_flops"] for step in each.report["work"]) for each in (tail, even))
    assert tail_flops <= 1.7 * even_flops
    assert output.results["train_attention_padding_fraction"] <= 0.35


def test_a_long_tail_of_audio_pads_little_and_changes_no_result(on_hpu, classify, tmp_path):
    for split, per_class in (("train", 80), ("test", 3)):
        write_sounds(tmp_path / "tail" / split, per_class, seed=0, durations=[5.0] + [0.15] * 19)
    flags = [*TAIL, *NO_DROPOUT, "--adam_epsilon=1e-12", "--max_steps=15", "--logging_steps=20"]
    run = on_hpu("run", *flags, data=tmp_path / "tail")
    on_cpu = classify(*flags, "--train_dir", tmp_path / "tail/train", "--validation_dir", tmp_path / "tail/test")
    simulation, output = run()
    assert static_faults(simulation) == []
    assert output.results["train_attention_padding_fraction"] <= 0.35
    for name in ("train_loss", "eval_loss"):
        assert output.results[name] == pytest.approx(on_cpu.results[name], abs=1e-4)


def test_blocks_that_are_compiled_apart_leave_a_dropped_layer_out(on_hpu, classify, tmp_path):
    flags = ["--do_train", "--max_steps=8", "--max_shapes=1", "--save_strategy=no", "--adam_epsilon=1e-12", *NO_DROPOUT]
    flags += ["--model_name_or_path", write_model(tmp_path / "model", tiny_config(num_hidden_layers=4))]
    flags += ["--layerdrop=0.4", "--weight_decay=0.1"]
    run, on_cpu = on_hpu("run", *flags, "--use_regional_compilation"), classify(*flags)
    simulation, output = run()
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert output.run["kernels"]["graphs"] == "one for each block"
    assert len(simulation.compiled_calls) > 1
    assert max(simulation.later("launches")) <= AROUND_THE_MODEL + 2 * 4 + 14
    assert not any(simulation.each_step("new_graphs")[2:])
    assert output.results["train_loss"] == pytest.approx(on_cpu.results["train_loss"], abs=1e-4)


SPOILS_THE_SECOND_UPDATE = """
def after_start():
    import itertools, torch
    from gaudi_core.training import step
    shares, with_share = itertools.count(), step.with_share
    def spoilt(batch, terms):
        inputs, share = with_share(batch, terms)
        return [inputs, share * (torch.nan if next(shares) == {batch} else 1)]
    step.with_share = spoilt
"""


@pytest.mark.parametrize(("mode", "batches"), [("compile", 2), ("lazy", 1), thorough("eager", 1)])
def test_an_update_that_is_not_finite_leaves_the_weights_finite(lora_on_hpu, mode, batches):
    flags = [
        "--do_train",
        "--max_steps=4",
        "--logging_steps=1",
        "--max_shapes=1",
        f"--gradient_accumulation_steps={batches}",
    ]
    _, output = lora_on_hpu("run", *flags, *MODES[mode], patch=SPOILS_THE_SECOND_UPDATE.format(batch=batches))()
    assert (output.logged("discarded_steps"), len(output.logged("loss"))) == ([1], 3)
    assert all(weight.isfinite().all() for weight in output.weights.values())


NOTES_EXCHANGES = """
def after_start():
    import atexit, json, torch
    from gaudi_core.runtime.world import World
    from gaudi_core.training.step import Step
    events, reduce, update, gather = [], torch.distributed.all_reduce, Step.update, World.gather

    def all_reduce(tensor, **options):
        within = torch._C._current_graph_task_id() >= 0
        events.append("host" if tensor.is_cpu else "in backward" if within else "after")
        assert options["async_op"]
        return reduce(tensor, **options)

    def noting_the_first_block(step, *arguments):
        weight = next(each for each in step._task.blocks[0].parameters() if each.requires_grad)
        with weight.register_hook(lambda _: events.append("first block")):
            events.append("update")
            update(step, *arguments)

    torch.distributed.all_reduce, Step.update = all_reduce, noting_the_first_block
    World.gather = lambda *arguments: events.append("wait") or gather(*arguments)
    atexit.register(lambda: print(json.dumps(events)))
"""


@pytest.mark.parametrize("mode", ["compile", thorough("lazy")])
def test_two_ranks_reduce_during_the_backward_pass_and_match_one(lora_on_hpu, lora, mode):
    flags = [
        "--do_train",
        "--max_steps=3",
        "--max_shapes=1",
        "--lora_dropout=0",
        "--learning_rate=1e-3",
        "--adam_epsilon=1e-12",
    ]
    port = str(free_port())
    ranks = [
        lora_on_hpu(
            str(rank),
            *flags,
            *MODES[mode],
            "--per_device_train_batch_size=4",
            "--save_strategy=no",
            patch=NOTES_EXCHANGES,
            MASTER_PORT=port,
            **World(rank, 2, rank, 2).variables(),
        )
        for rank in range(2)
    ]
    alone = lora(*flags)
    (simulation, output), _ = (rank() for rank in ranks)
    events = json.loads(simulation.stdout.splitlines()[-1])
    second = " | ".join(events).split("update")[2]
    assert second == " | in backward | first block | in backward | after | host | host | "[: len(second)]
    assert "after" in second
    assert_same_run(output, alone)
