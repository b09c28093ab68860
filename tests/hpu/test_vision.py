"""`gaudi-vision` on the simulated Gaudi."""

import pytest
import torch

from tests.pictures import OURS, SIZES, make_classifier, stock_loss, write_cifar, write_classifier, write_images
from tests.simulation import AROUND_THE_MODEL, MODES, SIXTY_STEPS, WHOLE, Running, simulated, static_faults
from tests.support import Output, thorough

pytestmark = simulated

PUBLISHED = """gaudi-vision classify --model_name_or_path {} --dataset_name {}
--output_dir out --remove_unused_columns False --do_train --learning_rate 2e-05 --per_device_train_batch_size 64
--evaluation_strategy no --save_strategy no --load_best_model_at_end True --save_total_limit 3 --seed 1337
--use_habana --use_lazy_mode --gaudi_config_name Habana/swin --throughput_warmup_steps 3
--ignore_mismatched_sizes --bf16 --num_train_epochs 1 --logging_steps 20 --dataloader_num_workers 8"""


@pytest.mark.parametrize("mode", [thorough("lazy"), "graphs", thorough("compile")])
def test_both_models_are_static_also_with_a_short_last_batch(vision_on_hpu, tiny_vit, tiny_swin, mode):
    flags = [*SIXTY_STEPS, *MODES[mode], "--bf16", "--per_device_train_batch_size=5"]
    runs = [vision_on_hpu(model.name, *flags, "--model_name_or_path", model) for model in (tiny_vit, tiny_swin)]
    for run, attention in zip(runs, ("FusedSDPA", "plain attention"), strict=True):
        simulation, output = run()
        assert static_faults(simulation) == output.run["fallbacks"] == []
        assert not any(simulation.each_step("new_graphs")[2:60])  # every image has a size of its own
        assert simulation.compiled_calls == {WHOLE if mode == "compile" else 0}
        assert output.run["kernels"]["attention"] == attention
        assert (output.run["kernels"].get("training") == "HPU graphs") == (mode == "graphs")
        assert output.results["eval_accuracy"] > 0.8


AUGMENTED = ["--mixup_alpha=0.8", "--cutmix_alpha=1", "--randaugment_ops=2"]
OTHER_FAMILIES = [each if each == "resnet" else thorough(each) for each in SIZES if each not in ("vit", "swin")]


@pytest.mark.parametrize("family", OTHER_FAMILIES)
@pytest.mark.thorough
def test_each_family_is_static_and_compiled_whole_by_default(vision_on_hpu, images, tmp_path, family):
    model = write_classifier(tmp_path / "start", make_classifier(family))
    flags = [*SIXTY_STEPS, *AUGMENTED, "--per_device_train_batch_size=5", "--model_name_or_path", model]
    simulation, output = vision_on_hpu("run", *flags)()
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert simulation.compiled_calls == {WHOLE}
    assert (output.run["kernels"]["forward"] == "stock") == (family not in OURS)
    assert output.results["eval_loss"] == pytest.approx(stock_loss(output.path, images / "test"), rel=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["resnet", "levit", "swinv2", "dinov2_with_registers"])
@pytest.mark.parametrize("mode", ["lazy", "graphs"])
def test_other_families_are_static_in_lazy_mode(vision_on_hpu, images, tmp_path, family, mode):
    """LeViT keeps its position bias from one evaluation to the next."""
    model = write_classifier(tmp_path / "start", make_classifier(family))
    flags = [*SIXTY_STEPS, *MODES[mode], "--per_device_train_batch_size=5", "--eval_strategy=steps", "--eval_steps=40"]
    simulation, output = vision_on_hpu("run", *flags, "--model_name_or_path", model)()
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert output.results["eval_loss"] == pytest.approx(stock_loss(output.path, images / "test"), rel=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("regional", [False, True])
def test_a_recomputed_batch_norm_ends_as_the_cpus(vision_on_hpu, classify_images, tmp_path, regional):
    model = write_classifier(tmp_path / "start", make_classifier("resnet"))
    flags = ["--do_train", "--max_steps=6", "--per_device_train_batch_size=5", "--adam_epsilon=1e-12"]
    flags += ["--model_name_or_path", model]
    run = vision_on_hpu("hpu", *flags, "--gradient_checkpointing", f"--use_regional_compilation={regional}")
    simulation, output = run()
    assert output.run["fallbacks"] == []
    stem_stages_and_head = 4
    assert simulation.compiled_calls == {AROUND_THE_MODEL + 2 * (stem_stages_and_head if regional else 1)}
    torch.testing.assert_close(output.weights, classify_images(*flags).weights, rtol=1e-3, atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("resnet", []),
        ("resnet", ["--gradient_checkpointing", "--use_regional_compilation"]),
        ("resnet", MODES["graphs"]),
        ("distilled deit", []),
        ("dinov2_with_registers", ["--gradient_checkpointing"]),
    ],
)
def test_the_step_passes_its_check(vision_on_hpu, monkeypatch, tmp_path, family, flags):
    monkeypatch.delenv("GAUDI_SKIP_STEP_CHECK")
    model = write_classifier(tmp_path / "start", make_classifier(family))
    simulation, _ = vision_on_hpu("run", "--do_train", "--max_steps=1", "--bf16", *flags, "--model_name", model)()
    assert "Checking the step on a tiny model" in simulation.stderr
    assert "could not be checked" not in simulation.stderr


def test_weights_are_the_cpus_the_position_bias_included(vision_on_hpu, classify_images, tiny_vit, tmp_path):
    swin = write_classifier(tmp_path / "swin", make_classifier("swin", drop_path_rate=0.0), size=26)
    flags = ["--do_train", "--do_eval", "--max_steps=8", "--logging_steps=1", "--adam_epsilon=1e-12"]
    flags += ["--per_device_train_batch_size=5", "--use_flash_attention"]
    models = {"vit": tiny_vit, "swin": swin}
    runs = {
        name: vision_on_hpu(f"hpu-{name}", *flags, *MODES["graphs"], "--model_name", each)
        for name, each in models.items()
    }
    for name, model in models.items():
        on_cpu, output = classify_images(*flags, "--model_name_or_path", model, out=f"cpu-{name}"), runs[name]()[1]
        assert output.logged("loss") == pytest.approx(on_cpu.logged("loss"), abs=1e-4)
        assert output.table("eval_confusion.csv") == on_cpu.table("eval_confusion.csv")
    start = Output(swin).weights
    for name in (name for name in start if "position_bias" in name):
        learnt = on_cpu.weights[name] - start[name]
        assert (output.weights[name] - on_cpu.weights[name]).norm() < 0.01 * learnt.norm()


@pytest.mark.thorough
def test_the_published_swin_command_runs(tiny_swin, tmp_path):
    write_images(tmp_path / "images" / "train", per_class=90, seed=0)
    write_images(tmp_path / "images" / "test", per_class=1, seed=1)
    command = PUBLISHED.format(tiny_swin, write_cifar(tmp_path / "cifar10", tmp_path / "images")).split()
    simulation, output = Running(tmp_path / "run", command, cold=True).result(), Output(tmp_path / "run" / "out")
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert output.run["planned_shapes"]["train"] == [[64, 64]]
    assert output.results["train_samples"] == 270
    assert output.results["train_samples_per_second"] > 0
