"""Every family and method on a CUDA device: op by op, replayed, and replayed in bf16, each against the CPU."""

import json

import pytest
import transformers

from tests import audio_families, decoders, pictures
from tests.llamas import write_llama

STEPS = ["--do_train", "--do_eval", "--max_steps=6", "--logging_steps=1", "--learning_rate=1e-4"]
STEPS += ["--per_device_train_batch_size=7"]
MODES = {"plain": [], "graphs": ["--cuda_graphs"], "bf16": ["--cuda_graphs", "--bf16"]}
HOST_DRAWN = ["--layerdrop=0.2", "--mask_time_prob=0.1", "--mask_feature_prob=0.1"]
METHODS = {
    "adalora": ["--peft_type=adalora", "--adalora_tinit=1", "--adalora_tfinal=2", "--adalora_delta_t=2"],
    "dora": ["--use_dora", "--modules_to_save", "lm_head", "input_layernorm"],
    "ia3": ["--peft_type=ia3", "--fp8"],
    "vera": ["--peft_type=vera", "--load_in_4bit"],
    "ln_tuning": ["--peft_type=ln_tuning"],
    "concatenation": ["--dataset_concatenation", "--max_seq_length=64"],
}


def without_dropout(folder):
    """Each device draws its own masks."""

    def zeroed(config):
        return {key: 0.0 if "drop" in key and isinstance(value, float) else value for key, value in config.items()}

    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text(), object_hook=zeroed)))
    return f"--model_name_or_path={folder}"


@pytest.fixture(params=MODES)
def follows_the_cpu(request, no_waiting):
    mode = request.param
    close = {"rel": 0.05, "abs": 0.05} if mode == "bf16" else {"rel": 1e-4, "abs": 1e-4}

    def check(run, *flags):
        on_cpu, output = run(*STEPS, *flags), run(*STEPS, *flags, "--device=cuda", *MODES[mode], out="gpu")
        assert output.run["fallbacks"] == []
        assert ("training" in output.run["kernels"]) == (mode != "plain")
        assert output.logged("loss") == pytest.approx(on_cpu.logged("loss"), **close)
        assert output.results["eval_loss"] == pytest.approx(on_cpu.results["eval_loss"], **close)
        if mode != "bf16":
            assert output.logged("grad_norm") == pytest.approx(on_cpu.logged("grad_norm"), rel=2e-3)
            assert output.logged("rewards/margins") == pytest.approx(on_cpu.logged("rewards/margins"), **close)

    return check


@pytest.mark.parametrize(
    ("family", "command"),
    [(each, audio_families.commands(each)[-1]) for each in audio_families.STATIC | audio_families.STOCK],
)
def test_audio(request, follows_the_cpu, tmp_path, family, command):
    if family == "sew-d" and transformers.SEWDModel.base_model_prefix != "sew_d":
        pytest.skip("this transformers misspells SEW-D's prefix, and so cannot give a bare one a head")
    model = without_dropout(audio_families.write_family(tmp_path / "model", family))
    flags = ["--ctc_zero_infinity"] * family.endswith("adapter")
    follows_the_cpu(request.getfixturevalue(command), model, *HOST_DRAWN, *flags)


@pytest.mark.parametrize("flags", [["--no_freeze_feature_encoder"], ["--lora_rank=2", "--lora_dropout=0"]])
def test_wav2vec2(follows_the_cpu, classify, tmp_path, flags):
    follows_the_cpu(classify, without_dropout(audio_families.write_family(tmp_path / "model", "mms")), *flags)


@pytest.mark.parametrize(
    "flags", [["--apply_spec_augment", *HOST_DRAWN], ["--freeze_encoder", "--lora_rank=2", "--lora_dropout=0"]]
)
def test_whisper(follows_the_cpu, whisper, flags):
    follows_the_cpu(whisper, "--language=ru", "--generation_max_length=14", *flags)


@pytest.mark.parametrize("family", pictures.SIZES)
def test_vision(follows_the_cpu, classify_images, tmp_path, family):
    model = pictures.write_classifier(tmp_path / "model", pictures.make_classifier(family))
    # So small a MobileNet is chaotic: on one CPU, a rounding of the rate changes its fourth gradient by 4%.
    follows_the_cpu(classify_images, without_dropout(model), *["--learning_rate=0"] * (family == "mobilenet_v2"))


@pytest.mark.parametrize("family", decoders.FAMILIES | decoders.LEAKY)
def test_decoders(follows_the_cpu, lora, tiny_llama, tmp_path, family):
    model = without_dropout(write_llama(tmp_path / "model", decoders.make_decoder(family)))
    follows_the_cpu(lora, model, f"--tokenizer_name={tiny_llama}", "--lora_dropout=0")


def test_a_routers_loss(follows_the_cpu, lora, tiny_llama, tmp_path):
    model = without_dropout(write_llama(tmp_path / "model", decoders.make_decoder("mixtral")))
    follows_the_cpu(lora, model, f"--tokenizer_name={tiny_llama}", "--lora_dropout=0", "--router_aux_loss_coef=0.5")


@pytest.mark.parametrize("method", METHODS)
def test_methods(follows_the_cpu, lora, method):
    follows_the_cpu(lora, "--lora_dropout=0", *METHODS[method])


@pytest.mark.parametrize("command", ["sft", "dpo"])
def test_sft_and_dpo(request, follows_the_cpu, command):
    follows_the_cpu(request.getfixturevalue(command))
