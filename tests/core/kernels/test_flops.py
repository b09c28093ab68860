"""`total_flos` against torch's count of the products that ran, on batches with nothing to pad."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from gaudi_audio.models.flops import audio_flops
from gaudi_core.runtime.cpu import CpuRuntime
from gaudi_core.training.step import Step
from tests import llamas, pictures, support, whispers

FLAGS = ["--do_train", "--max_steps=1", "--per_device_train_batch_size=1", "--attn_implementation=eager"]


@pytest.fixture
def counter(monkeypatch):
    counter, update = FlopCounterMode(display=False), Step.update

    def counted(*arguments):
        with counter:
            update(*arguments)

    monkeypatch.setattr(Step, "update", counted)
    return counter


@pytest.mark.parametrize("name", ["vit", "swin", "lora", "frozen encoder", "trained encoder"])
def test_the_useful_flops_are_those_that_ran(request, counter, monkeypatch, tmp_path, name):
    if name == "lora":
        model = llamas.write_llama(tmp_path / "model", llamas.make_llama(num_hidden_layers=12))
        recipe, flags = "lora", ["--lora_target_modules", "q_proj", "k_proj", "v_proj"]
    elif name in pictures.SIZES:
        model = pictures.write_classifier(tmp_path / "model", pictures.make_classifier(name))
        recipe, flags = "classify_images", []
    else:
        monkeypatch.setattr(CpuRuntime, "compiles_all", True)  # for a card's positional convolution
        config = support.tiny_config(layerdrop=0.0, num_conv_pos_embedding_groups=1, num_hidden_layers=8)
        model = support.write_model(tmp_path / "model", config)
        recipe, flags = "classify", ["--freeze_feature_encoder", name == "frozen encoder"]
    output = request.getfixturevalue(recipe)(*FLAGS, *flags, "--model_name_or_path", model)
    assert output.results["total_flos"] == pytest.approx(counter.get_total_flops(), rel=0.05)


@pytest.mark.parametrize(
    ("heads", "freezes", "rank"), [(1, False, 0), (1, True, 0), (16, False, 0), (16, True, 0), (1, True, 2)]
)
def test_whispers_are_too_whichever_way_its_decoder_listens(whisper, counter, tmp_path, heads, freezes, rank):
    sizes = {"d_model": 64, "encoder_layers": 8, "decoder_layers": 8, "decoder_attention_heads": heads}
    model = whispers.write_whisper(tmp_path / "model", **sizes)
    flags = ["--per_device_train_batch_size=1", "--num_train_epochs=1", "--attn_implementation=eager"]
    support.write_speech(tmp_path / "clips", rows=1, seed=0)
    flags += ["--train_dir", tmp_path / "clips", "--language=ru", "--freeze_encoder", freezes]
    flags += ["--lora_rank", rank] * bool(rank)
    output = whisper("--do_train", "--model_name_or_path", model, *flags)
    counts = counter.get_flop_counts()
    (spectrogram,) = (sum(ops.values()) for name, ops in counts.items() if name.endswith("log_mel"))
    products = sum(count for op, count in counts["Global"].items() if "convolution" not in str(op))
    assert output.results["total_flos"] == pytest.approx(products - spectrogram, rel=0.05)


def test_a_config_that_nests_its_sizes_or_lacks_them_stops_no_run():
    model = torch.nn.Linear(3, 5)
    model.config = SimpleNamespace(encoder_config=SimpleNamespace(num_hidden_layers=2, hidden_size=4))
    assert audio_flops(model, 1) == (90, 96)
    model.config = SimpleNamespace()
    assert audio_flops(model, 1) == (90, 0)
