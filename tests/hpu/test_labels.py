"""Several labels to a row, scores and class weights, on the simulated Gaudi."""

import pytest

from tests.audio.commands.test_labels import write_chords, write_scores
from tests.core.recipes.test_rare_classes import keep_first
from tests.simulation import MODES, SIXTY_STEPS, WHOLE, simulated, static_faults
from tests.support import NO_RANDOMNESS, thorough

pytestmark = simulated

DROPS_WEIGHTS = """
def after_start():
    from torch.nn import functional
    def faulty(logits, labels, weights=None, plain=functional.cross_entropy, **options):
        return plain(logits, labels, None if logits.device.type == "hpu" else weights, **options)
    functional.cross_entropy = faulty
"""


@pytest.mark.parametrize(
    ("write", "mode"),
    [
        (write_chords, "graphs"),
        thorough(write_chords, "compile"),
        thorough(write_scores, "lazy"),
        thorough(write_scores, "compile"),
    ],
)
def test_it_is_static_and_has_the_losses_of_a_cpu(on_hpu, classify, tmp_path, write, mode):
    flags = [*SIXTY_STEPS, *NO_RANDOMNESS, *write(tmp_path / "data")[0], "--learning_rate=1e-4"]
    flags += ["--adam_epsilon=1e-12"]  # Intel's AdamW adds it in another place than torch's
    running = on_hpu("card", *flags, *MODES[mode])
    on_cpu, (run, output) = classify(*flags), running()
    assert static_faults(run) == []
    assert (run.compiled_calls, output.run["fallbacks"]) == ({WHOLE if mode == "compile" else 0}, [])
    for name in ("train_loss", "eval_loss"):
        assert output.results[name] == pytest.approx(on_cpu.results[name], abs=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", MODES)
def test_class_weights_cost_no_wait_and_no_graph_and_give_the_losses_of_a_cpu(on_hpu, classify, sounds, tmp_path, mode):
    clips = keep_first(sounds / "train", tmp_path / "clips", {"high": 8, "low": 2, "middle": 6})
    flags = [*SIXTY_STEPS, *NO_RANDOMNESS, "--train_dir", clips, "--learning_rate=1e-4", "--adam_epsilon=1e-12"]
    plain, unweighted = on_hpu("plain", *flags, *MODES[mode])()
    flags += ["--class_weights=balanced"]
    running = on_hpu("card", *flags, *MODES[mode])
    on_cpu, (run, output) = classify(*flags), running()
    assert (static_faults(run), output.run["fallbacks"]) == ([], [])
    for key in ("host_syncs", "new_graphs"):
        assert run.each_step(key) == plain.each_step(key)
    assert run.compiled_calls == plain.compiled_calls
    assert output.results["train_loss"] != pytest.approx(unweighted.results["train_loss"], abs=1e-3)
    for name in ("train_loss", "eval_loss"):
        assert output.results[name] == pytest.approx(on_cpu.results[name], abs=1e-4)


@pytest.mark.thorough
def test_the_check_of_the_step_finds_a_card_that_drops_the_weights(on_hpu):
    flags = ["--do_train", "--max_steps=2", "--class_weights=balanced", *MODES["lazy"]]
    run, _ = on_hpu("faulty", *flags, patch=DROPS_WEIGHTS, GAUDI_SKIP_STEP_CHECK="")(code=2)
    assert "with class weights fails its check" in run.stderr
    assert "Checking the step" in on_hpu("sound", *flags, GAUDI_SKIP_STEP_CHECK="")()[0].stderr
