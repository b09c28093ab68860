"""Several labels to a row, and scores, on the simulated Gaudi."""

import pytest

from tests.audio.commands.test_labels import write_chords, write_scores
from tests.simulation import MODES, SIXTY_STEPS, WHOLE, simulated, static_faults
from tests.support import NO_RANDOMNESS, thorough

pytestmark = simulated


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
