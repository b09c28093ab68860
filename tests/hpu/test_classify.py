"""`gaudi-audio classify` on the simulated Gaudi."""

import json

import numpy as np
import pytest
import torch

from tests.simulation import MODES, SIXTY_STEPS, WHOLE, Running, simulated, start_script, static_faults
from tests.support import CLOSE, LEARNS, NO_DROPOUT, NO_RANDOMNESS, Output, assert_identical, thorough, write_sounds

pytestmark = simulated


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Two sets of as many clips, one with ten times the distinct lengths of the other."""
    folders = []
    for lengths in (6, 60):
        folders.append(tmp_path_factory.mktemp("varied"))
        for split, per_class in (("train", 33), ("test", 7)):
            write_sounds(folders[-1] / split, per_class, lengths, durations=np.linspace(0.1, 1.28, lengths))
    return folders


@pytest.mark.parametrize("mode", [thorough("lazy"), "graphs", "compile"])
def test_it_is_static(on_hpu, varied, mode):
    flags = [*SIXTY_STEPS, *MODES[mode], "--bf16", "--per_device_train_batch_size=16"]
    runs = [on_hpu(data.name, *flags, data=data) for data in varied]
    (few, _), (many, output) = (run() for run in runs)
    assert len(many.report["steps"]) == 60
    assert static_faults(few) == static_faults(many) == []
    assert many.report["graphs"] <= few.report["graphs"]
    assert many.compiled_calls == {WHOLE if mode == "compile" else 0}
    assert output.run["fallbacks"] == []
    assert output.run["kernels"] == {
        "forward": "static Wav2Vec2",
        "attention": "FusedSDPA",
        "optimizer": "FusedAdamW",
        "encoder": "cached",
    } | ({"training": "HPU graphs", "inference": "HPU graphs"} if mode == "graphs" else {}) | (
        {"graphs": "one for the whole model"} if mode == "compile" else {"clipping": "FusedClipNorm"}
    )
    assert output.json("config.json")["layerdrop"] > 0 < output.json("config.json")["mask_time_prob"]
    assert output.results["train_padding_fraction"] <= 0.2


@pytest.mark.thorough
def test_it_is_static_with_crops_accumulation_recompute_and_unfused_kernels(on_hpu, varied, tmp_path):
    (tmp_path / "unfused.json").write_text('{"use_dynamic_shapes": true}')
    shared = [*SIXTY_STEPS, "--max_length_seconds=0.8", "--gradient_accumulation_steps=2"]
    unfused = [
        "--gradient_checkpointing",
        "--no_freeze_feature_encoder",
        "--gaudi_config_name",
        tmp_path / "unfused.json",
    ]
    runs = on_hpu("a", *shared, *MODES["graphs"], data=varied[1]), on_hpu("b", *shared, *MODES["lazy"], *unfused)
    (graphs, _), (lazy, output) = (run() for run in runs)
    assert static_faults(graphs) == static_faults(lazy) == []
    assert (graphs.report["dynamic_shapes"], lazy.report["dynamic_shapes"]) == (False, True)
    assert output.run["kernels"]["optimizer"] == "torch.optim.AdamW"


TWENTY_STEPS = ["--do_train", "--do_eval", "--max_steps=20", "--logging_steps=1", "--adam_epsilon=1e-12"]
TWENTY_STEPS += ["--weight_decay=0.1", "--max_grad_norm=0.2", "--per_device_train_batch_size=5"]


def loss_gap(first, second):
    """The largest difference between two runs' logged losses."""
    losses = [[*run.logged("loss"), run.results["eval_loss"]] for run in (first, second)]
    assert len(losses[0]) == 21
    return np.abs(np.subtract(*losses)).max()


@pytest.mark.parametrize("modes", [("lazy", "graphs"), ("eager", "compile")], ids="-".join)
def test_twenty_losses_are_the_cpus(on_hpu, classify, modes):
    runs = [on_hpu(mode, *TWENTY_STEPS, *NO_RANDOMNESS, *MODES[mode]) for mode in modes]
    on_cpu = classify(*TWENTY_STEPS, *NO_RANDOMNESS)
    for mode, (simulation, output) in zip(modes, (run() for run in runs), strict=True):
        assert simulation.report["mode"] == output.run["mode"] == mode.replace("graphs", "lazy")
        assert loss_gap(output, on_cpu) <= 1e-4


MASKED_STEPS = [*TWENTY_STEPS, *NO_DROPOUT, "--layerdrop=0.4", "--mask_time_prob=0.4", "--mask_feature_prob=0.2"]
MASKED_STEPS += ["--per_device_train_batch_size=2", "--gradient_accumulation_steps=3"]

MASK_INSIDE_THE_GRAPH = """
def after_start():
    import numpy, torch
    from gaudi_audio.models.wav2vec2 import StaticWav2Vec2
    mask, rng = StaticWav2Vec2._mask, {generator}

    def draw_inside(self, hidden, inputs):
        if "time_mask" in inputs:
            inputs = dict(inputs, time_mask=torch.from_numpy(rng.random(len(hidden)) < 0.4).to("hpu"))
        return mask(self, hidden, inputs)

    StaticWav2Vec2._mask = draw_inside
"""


def test_masks_gates_and_accumulation_are_live_under_graphs(on_hpu, classify):
    run = on_hpu("graphs", *MASKED_STEPS, *MODES["graphs"])
    on_cpu = classify(*MASKED_STEPS)
    assert loss_gap(run()[1], on_cpu) <= 1e-4


def test_dropout_varies_under_graphs(on_hpu):
    # With one row and a rate of 0, only dropout can move the gradient.
    still = ["--do_train", "--max_steps=6", "--logging_steps=1", "--learning_rate=0", "--max_train_samples=1"]
    flags = [*still, *NO_RANDOMNESS, *MODES["graphs"]]
    runs = [on_hpu(name, *flags, f"--{name}=0.5") for name in ("weight_decay", "attention_dropout", "hidden_dropout")]
    assert [len(set(run()[1].logged("grad_norm"))) for run in runs] == [1, 6, 6]


@pytest.mark.thorough
def test_graphs_reach_the_same_accuracy_with_all_randomness_on(on_hpu):
    runs = [on_hpu(mode, *LEARNS, *MODES[mode]) for mode in ("lazy", "graphs")]
    lazy, graphs = (run()[1].results["eval_accuracy"] for run in runs)
    assert graphs == lazy >= 8 / 9


def test_a_run_resumes_exactly_and_moves_between_devices(on_hpu, classify):
    flags = [*TWENTY_STEPS, "--save_steps=7", *MODES["graphs"]]
    unbroken, plain = on_hpu("unbroken", *flags), on_hpu("plain", *flags, *NO_DROPOUT)
    unbroken, plain = unbroken()[1], plain()[1]
    resumed = on_hpu("resumed", *flags, "--resume_from_checkpoint", unbroken.path / "checkpoint-7")
    on_cpu = classify(*flags, *NO_DROPOUT, "--resume_from_checkpoint", plain.path / "checkpoint-7")
    assert loss_gap(on_cpu, plain) <= 1e-4
    torch.testing.assert_close(resumed()[1].weights, unbroken.weights, rtol=0, atol=0)


def test_planted_missing_mark_step_and_item(on_hpu):
    no_marks = """
def after_start():
    from gaudi_core.runtime.hpu import HpuRuntime
    HpuRuntime.mark_step = lambda self: None
"""
    reads = """
def after_start():
    import torch
    from gaudi_core.runtime.hpu import HpuRuntime
    HpuRuntime.before_backward = lambda self: torch.ones(1, device="hpu").item()
"""
    flags = [*SIXTY_STEPS, "--use_lazy_mode", "--max_steps=10", "--gradient_accumulation_steps=2"]
    unmarked, reading = on_hpu("unmarked", *flags, patch=no_marks), on_hpu("reading", *flags, patch=reads)
    assert "a mark_step is missing" in static_faults(unmarked()[0])
    assert static_faults(reading()[0]) == ["a step waits for the device"]


def test_planted_mask_drawn_inside_a_graph_is_noticed(on_hpu):
    patch = MASK_INSIDE_THE_GRAPH.format(generator="numpy.random")
    _, output = on_hpu("run", *MASKED_STEPS, "--max_steps=2", *MODES["graphs"], patch=patch)()
    assert "draws random numbers on the host" in output.run["fallbacks"][0]["reason"]


@pytest.mark.thorough
def test_planted_mask_from_a_private_generator_is_frozen_by_a_graph(on_hpu):
    patch = MASK_INSIDE_THE_GRAPH.format(generator="numpy.random.default_rng(0)")
    runs = [on_hpu(mode, *MASKED_STEPS, *MODES[mode], patch=patch) for mode in ("graphs", "lazy")]
    frozen, unfrozen = (run()[1] for run in runs)
    assert frozen.run["kernels"]["training"] == "HPU graphs"
    assert loss_gap(frozen, unfrozen) > 1e-3


def test_planted_wrong_kernels_fall_back_or_stop(on_hpu, classify):
    wrong = """
def after_start():
    from habana_frameworks.torch.hpex import kernels, normalization, optimizers
    backward, step = kernels.FusedSDPA.backward, optimizers.FusedAdamW.step
    kernels.FusedSDPA.backward = staticmethod(lambda ctx, upstream: backward(ctx, upstream * 1.1))
    optimizers.FusedAdamW.step = lambda self: (step(self), step(self))
    normalization.FusedClipNorm.clip_norm = lambda self, weights: weights[0].grad.norm()
"""
    flags = [*TWENTY_STEPS, *NO_RANDOMNESS, "--use_lazy_mode"]
    default, named = (
        on_hpu("default", *flags, patch=wrong),
        on_hpu("named", *flags, "--use_flash_attention", patch=wrong),
    )
    simulation, output = default()
    assert [each["wanted"] for each in output.run["fallbacks"]] == ["FusedSDPA", "FusedAdamW", "FusedClipNorm"]
    assert "Using plain attention in place of FusedSDPA: in the self-check" in simulation.stderr
    assert loss_gap(output, classify(*flags)) <= 1e-4
    assert "--use_flash_attention asks for FusedSDPA" in named(code=2)[0].stderr


WATCH_DTYPES = """
def after_start():
    import atexit, json, torch
    seen = set()

    def note(module, _, output):
        if isinstance(output, torch.Tensor) and torch.is_autocast_enabled("hpu"):
            seen.add(f"{type(module).__name__} {output.dtype}")

    torch.nn.modules.module.register_module_forward_hook(note)
    atexit.register(lambda: print(json.dumps(sorted(seen))))
"""


HMP = {"use_habana_mixed_precision": True, "hmp_bf16_ops": ["add", "gelu", "linear"], "hmp_fp32_ops": ["softmax"]}


def test_op_lists_reach_the_bridge_and_runs_at_once_keep_their_own(on_hpu, tmp_path):
    configs = {
        "linear": {"use_torch_autocast": True, "autocast_fp32_ops": ["linear"]},
        "norm": {"use_torch_autocast": True, "autocast_fp32_ops": ["layer_norm"]},
        "hmp": HMP,
    }
    flags = ["--do_train", "--max_steps=1", "--no_freeze_feature_encoder", "--use_lazy_mode"]
    runs = {}
    for name, config in configs.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
        runs[name] = on_hpu(name, *flags, "--gaudi_config_name", tmp_path / f"{name}.json", patch=WATCH_DTYPES)
    (tmp_path / "mine.txt").write_text("conv1d\nlinear\n")
    own_list = {"PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST": str(tmp_path / "mine.txt")}
    config = ["--gaudi_config_name", tmp_path / "linear.json"]
    runs["mine"] = on_hpu("mine", *flags, *config, patch=WATCH_DTYPES, **own_list)
    results = {name: run() for name, run in runs.items()}

    def dtypes(name, module):
        seen = json.loads(results[name][0].stdout.splitlines()[-1])
        return {entry.partition(" torch.")[2] for entry in seen if entry.startswith(f"{module} ")}

    assert (dtypes("linear", "Linear"), dtypes("linear", "LayerNorm")) == ({"float32"}, {"bfloat16"})
    assert (dtypes("norm", "Linear"), dtypes("norm", "LayerNorm")) == ({"bfloat16"}, {"float32"})
    assert dtypes("mine", "Linear") == dtypes("hmp", "Linear") == {"bfloat16"}
    assert dtypes("hmp", "GELUActivation") == {"bfloat16"}  # which follows every convolution


@pytest.mark.thorough
def test_it_learns_under_the_op_lists_of_an_old_config(on_hpu, tmp_path):
    (tmp_path / "hmp.json").write_text(json.dumps(HMP))
    flags = [*LEARNS, "--logging_steps=30", "--use_lazy_mode", "--gaudi_config_name", tmp_path / "hmp.json"]
    first, *_, last = on_hpu("run", *flags)()[1].logged("loss")
    assert last < first / 2


def test_graphs_give_way_to_checkpointing_and_the_profiler_runs(on_hpu):
    flags = ["--do_train", "--max_steps=3", "--gradient_checkpointing", "--profiling_steps=1"]
    _, output = on_hpu("run", *flags, *MODES["graphs"])()
    assert "gradient checkpointing" in output.run["fallbacks"][0]["reason"]
    assert list(output.path.glob("profile/*.json"))


def test_predict_agrees_with_the_cpu(classify, sounds, tmp_path, capsys):
    from gaudi_audio.cli import main

    words = ["predict", "--model_name_or_path", classify("--do_train").path, *sorted(sounds.glob("test/*/*.wav"))]
    running = Running(
        tmp_path / "hpu", ["gaudi-audio", *words, "--per_device_eval_batch_size=2", *MODES["graphs"]], cold=True
    )
    capsys.readouterr()
    main([*map(str, words), "--device=cpu"])
    on_cpu, on_card = (
        [json.loads(line) for line in text.splitlines()] for text in (capsys.readouterr().out, running.result().stdout)
    )
    assert len(on_cpu) == 9
    assert on_card == [
        line | {"score": pytest.approx(line["score"], abs=CLOSE[torch.float32]["atol"])} for line in on_cpu
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["use_lazy_mode", "torch_compile"])
def test_the_function_trains_twice_in_a_process_that_began_with_a_dry_run(tiny_model, sounds, tmp_path, mode):
    source = f"""
        import gaudi_audio
        flags = dict(model_name_or_path="{tiny_model}", train_dir="{sounds}/train", validation_dir="{sounds}/test")
        flags |= dict(do_train=True, do_eval=True, max_steps=3, use_habana=True, {mode}=True, class_weights="balanced")
        gaudi_audio.classify(**flags, dry_run=True)
        for name in ("first", "second"):
            gaudi_audio.classify(**flags, output_dir=name)
    """
    start_script(tmp_path, source, lazy=mode == "use_lazy_mode").result()
    first, second = (Output(tmp_path / name) for name in ("first", "second"))
    assert first.run["device"] == second.run["device"] == "hpu"
    assert first.run["fallbacks"] == second.run["fallbacks"] == []
    assert_identical(first, second)
