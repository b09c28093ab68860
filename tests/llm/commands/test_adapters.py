"""PEFT's methods and options, through the commands and against stock PEFT."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

from gaudi_llm.cli import main
from tests.adapting import assert_merges, assert_scores, load_stock
from tests.decoders import make_decoder
from tests.llamas import write_llama
from tests.support import assert_identical, assert_same_run, thorough

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")]

TRAIN = ["--do_train", "--do_eval", "--train_on_inputs=False", "--max_steps=6"]
ADALORA = ["--peft_type=adalora", "--adalora_tinit=1", "--adalora_tfinal=1", "--adalora_delta_t=2"]
KINDS = {
    "dora": ["--use_dora", "--use_rslora", "--lora_r=4"],
    "saved": ["--modules_to_save", "lm_head", "input_layernorm"],
    "adalora": ADALORA,
    "ia3": ["--peft_type=ia3"],
    "vera": ["--peft_type=vera"],
    "ln_tuning": ["--peft_type=ln_tuning"],
}
SETTINGS = {
    "dora": {"use_dora": True, "use_rslora": True, "r": 4},
    "saved": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "adalora": {"peft_type": "ADALORA", "init_r": 12, "target_r": 4, "deltaT": 2, "total_step": 6},
    "ia3": {"peft_type": "IA3", "feedforward_modules": ["down_proj"]},
    "vera": {"peft_type": "VERA", "r": 256},
    "ln_tuning": {"peft_type": "LN_TUNING"},
}


def resume(lora, whole, *flags, **options):
    shutil.copytree(whole.path / "checkpoint-3", whole.path.with_name("resumed") / "checkpoint-3", dirs_exist_ok=True)
    return lora(*flags, out="resumed", **options)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_trains_resumes_and_merges_as_stock_peft_reads_it(lora, tiny_llama, kind, capsys):
    flags = [*TRAIN, *KINDS[kind], "--save_steps=3"]
    output = lora(*flags)
    assert "no effect" not in capsys.readouterr().err
    assert output.json("adapter_config.json").items() >= SETTINGS[kind].items()
    earlier = load_file(output.path / "checkpoint-3" / "adapter_model.safetensors")
    still = {name for name, weight in output.weights.items() if torch.equal(weight, earlier[name])}
    assert all(name.startswith("base_model.vera_") or name.endswith("lora_E") for name in still)
    assert_scores(output, load_stock(tiny_llama, output.path))
    assert_identical(resume(lora, output, *flags), output)
    assert_merges(output.path, tiny_llama, capsys)


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["gpt2", "phi3", "gemma3", "qwen3_moe"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_suits_other_families(lora, tmp_path, kind, family, capsys):
    base = write_llama(tmp_path / "base", make_decoder(family))
    flags = ["--modules_to_save=lm_head"] if kind == "saved" else KINDS[kind]
    output = lora(*TRAIN, *flags, "--model_name_or_path", base)
    assert not any("vision" in name or "projector" in name for name in output.weights)
    assert_scores(output, load_stock(base, output.path))
    assert_merges(output.path, base, capsys)


@pytest.mark.parametrize(
    ("kind", "storage"),
    [
        ("adalora", "--load_in_4bit"),
        *(thorough(kind, flag) for kind in list(KINDS)[1:] for flag in ("--fp8", "--load_in_4bit", "--no_fp8")),
        thorough("dora", "--no_fp8"),
    ],
)
def test_in_bf16_and_over_narrow_weights_they_stay_in_fp32(lora, kind, storage):
    flags = [*TRAIN, *KINDS[kind], storage, "--bf16", "--gradient_checkpointing"]
    output = lora(*flags)
    assert {weight.dtype for weight in output.weights.values()} == {torch.float32}
    again = lora(*flags, "--do_train=False", "--model_name_or_path", output.path, out="again")
    assert again.results["eval_loss"] == pytest.approx(output.results["eval_loss"], rel=2e-3)


LORA = peft.LoraConfig
STOCK = {
    "bias": lambda: LORA(lora_bias=True, lora_alpha=32),
    "tied copies": lambda: LORA(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "tied adapters": lambda: LORA(target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True),
    "replication": lambda: LORA(layer_replication=[[0, 2], [1, 2]]),
    "ia3": peft.IA3Config,
    "vera": lambda: peft.VeraConfig(r=16, projection_prng_key=3),
    "ln_tuning": peft.LNTuningConfig,
}


def write_stock(base, folder, config):
    config.task_type = "CAUSAL_LM"
    model = peft.get_peft_model(load_stock(base), config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    if isinstance(config, peft.AdaLoraConfig):
        names = [name for name, _ in model.base_model.model.named_parameters() if "lora_E" in name]
        config.rank_pattern = {name: [rank < index for rank in range(4)][::-1] for index, name in enumerate(names)}
    # PEFT cannot write its own tied adapters as safetensors in every release.
    model.save_pretrained(folder, safe_serialization=not getattr(config, "ensure_weight_tying", False))
    return folder


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        *((kind, "llama") for kind in list(STOCK)[:4]),
        *(thorough(kind, "llama") for kind in list(STOCK)[4:]),
        *(thorough(kind, "qwen2") for kind in STOCK),
    ],
)
def test_stock_pefts_adapters_train_on_and_merge(lora, tmp_path, kind, family, capsys):
    base = write_llama(tmp_path / "base", make_decoder(family, attention_bias=True))
    theirs = write_stock(base, tmp_path / "theirs", STOCK[kind]())
    flags = [*TRAIN, "--model_name_or_path", theirs, "--save_steps=3"]
    assert_scores(lora(*flags, "--do_train=False", out="scored"), load_stock(base, theirs))
    output = lora(*flags)
    assert_scores(output, load_stock(base, output.path))
    assert_identical(resume(lora, output, *flags), output)
    assert_merges(output.path, base, capsys)
    if kind == "tied adapters":
        weights = {name.split(".", 2)[2]: weight for name, weight in output.weights.items()}
        assert torch.equal(weights["lm_head.lora_A.weight"], weights["model.embed_tokens.lora_embedding_B"].T)


@pytest.mark.thorough
def test_a_stock_adapter_on_stacked_experts_trains_on_and_merges(lora, tmp_path, capsys):
    base = write_llama(tmp_path / "base", make_decoder("qwen3_moe"))
    theirs = write_stock(base, tmp_path / "theirs", LORA(target_modules="all-linear"))
    output = lora(*TRAIN, "--model_name_or_path", theirs)
    assert any(".experts." in name for name in output.weights)
    assert_scores(output, load_stock(base, output.path))
    assert_merges(output.path, base, capsys)


def kept_ranks(weights):
    return [(weight != 0).flatten().tolist() for name, weight in sorted(weights.items()) if name.endswith("lora_E")]


def test_an_adapter_that_stock_adalora_pruned_loads_and_keeps_its_ranks(lora, tiny_llama, tmp_path, capsys):
    theirs = write_stock(tiny_llama, tmp_path / "theirs", peft.AdaLoraConfig(init_r=4, target_r=2, total_step=9))
    flags = [*TRAIN, "--model_name_or_path", theirs]
    assert_scores(lora(*flags, "--do_train=False", out="scored"), load_stock(tiny_llama, theirs))
    output = lora(*flags)
    assert "ranks already, and they stay" in capsys.readouterr().err
    assert kept_ranks(output.weights) == [[rank < index for rank in range(4)][::-1] for index in range(4)]
    assert_scores(output, load_stock(tiny_llama, output.path))


def test_adalora_meets_its_budget_and_its_penalty_counts_once_in_an_update(lora):
    flags = [*TRAIN, *ADALORA, "--lora_dropout=0", "--learning_rate=1e-3", "--logging_steps=1"]
    output, free = lora(*flags), lora(*flags, "--adalora_orth_reg_weight=0", out="free")
    assert sum(map(sum, kept_ranks(output.weights))) == 4 * 4
    # At the start the factors are nearly zero, and so about as far from orthogonal as zero is.
    assert output.logged("loss")[0] - free.logged("loss")[0] == pytest.approx(0.5 * 12**0.5, rel=0.02)
    halves = ["--per_device_train_batch_size=4", "--gradient_accumulation_steps=2"]
    assert_same_run(lora(*flags, *halves, out="halves"), output)


def test_a_checkpoint_from_before_these_flags_resumes_only_without_them(lora, capsys):
    flags = [*TRAIN, "--save_steps=3"]
    whole = lora(*flags)
    file = whole.path / "checkpoint-3" / "checkpoint.json"
    manifest = json.loads(file.read_text())
    for flag in ("--peft_type", "--use_dora", "--use_rslora", "--modules_to_save", "--load_in_4bit"):
        del manifest["settings"][flag]
    file.write_text(json.dumps(manifest))
    resume(lora, whole, *flags, "--use_rslora", "--load_in_4bit", code=2)
    assert "--use_rslora has changed from False to True; --load_in_4bit has changed" in capsys.readouterr().err
    assert_identical(resume(lora, whole, *flags), whole)


def test_flags_of_another_method_are_announced(lora, capsys):
    flags = ["--peft_type=ia3", "--ia3_target_modules=q_proj", "--lora_r=8", "--use_dora", "--adapter_len=10"]
    output = lora("--do_train", "--max_steps=1", *flags)
    messages = capsys.readouterr().err
    assert messages.count("--peft_type ia3, so these have no effect: --lora_rank, --use_dora.") == 1
    assert "--adapter_len has no effect" in messages
    assert peft.PeftConfig.from_pretrained(output.path).feedforward_modules == set()


MISTAKES = {
    "--peft_type=llama-adapter": "llama-adapter is not supported: it gives attention tokens",
    "--peft_type=loha": "has no such method. The methods are lora, adalora, ia3, vera, ln_tuning",
    "--peft_type=adalora": "in its first 50 and last 100 steps, and this run has 6",
    "--peft_type=adalora --adalora_target_r=13": "must be at most --adalora_init_r",
    "--peft_type=ia3 --feedforward_modules=up_proj": "'up_proj', which is no layer that IA3 scales",
    "--peft_type=vera --vera_target_modules=embed_tokens": "Check --vera_target_modules",
    "--peft_type=ln_tuning --ln_target_modules=nrom": "Did you mean norm?",
    "--modules_to_save=lm_haed": "Did you mean lm_head?",
    "--modules_to_save=mlp --fp8": "trains a copy of a block's layer, and so does not work with --fp8",
    "--use_dora --load_in_4bit": "does not work with --load_in_4bit",
    "--fp8 --load_in_4bit": "Remove one",
}


@pytest.mark.parametrize("flags", MISTAKES)
def test_what_cannot_work_is_refused_by_name(lora, flags, capsys):
    output = lora(*TRAIN, *flags.split(), code=2)
    assert MISTAKES[flags] in capsys.readouterr().err
    assert not output.path.exists()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (STOCK["bias"], "has no bias to merge it into"),
        (lambda: LORA(alora_invocation_tokens=[5], task_type="CAUSAL_LM"), "an aLoRA adapter"),
        (lambda: peft.PromptTuningConfig(num_virtual_tokens=2), "lengthens each row"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tiny_llama, tmp_path, config, cause, capsys):
    theirs = write_stock(tiny_llama, tmp_path / "theirs", config())
    assert main(["merge", f"--model_name_or_path={theirs}", f"--output_dir={tmp_path / 'merged'}"]) == 2
    assert cause in capsys.readouterr().err
