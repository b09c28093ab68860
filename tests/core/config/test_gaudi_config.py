import json
import os
import sys
from pathlib import Path

import pytest

from gaudi_core import GaudiConfig, UserError, configure
from gaudi_core.config.autocast_ops import DEFAULT_BF16_OPS, DEFAULT_FP32_OPS
from gaudi_core.config.environment import LIST_VARIABLES, MODE_VARIABLE

HMP_FILE = {
    "use_habana_mixed_precision": True,
    "hmp_opt_level": "O1",
    "hmp_is_verbose": False,
    "use_fused_adam": True,
    "hmp_bf16_ops": ["add", "gelu", "div", "linear", "softmax"],
    "hmp_fp32_ops": ["embedding", "nll_loss", "log_softmax"],
    "optimum_version": "1.4.0",
}


def load(tmp_path, content):
    (tmp_path / "gaudi_config.json").write_text(json.dumps(content))
    return GaudiConfig.from_pretrained(tmp_path)


def test_round_trip_through_a_folder_and_a_file(tmp_path):
    config = GaudiConfig(use_fused_adam=True, autocast_bf16_ops=["mm"], use_dynamic_shapes=True)
    config.save_pretrained(tmp_path / "new")
    file = tmp_path / "new" / "gaudi_config.json"
    assert GaudiConfig.from_pretrained(tmp_path / "new") == GaudiConfig.from_pretrained(str(file)) == config
    assert len(json.loads(file.read_text())) == 6


def test_a_hub_id_is_downloaded(tmp_path, monkeypatch):
    GaudiConfig(use_dynamic_shapes=True).save_pretrained(tmp_path)
    files = {("acme/speech", "gaudi_config.json", "v2"): tmp_path / "gaudi_config.json"}
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda repo, name, revision, **_: files[repo, name, revision]
    )
    assert GaudiConfig.from_pretrained("acme/speech", revision="v2").use_dynamic_shapes


@pytest.mark.parametrize(("name", "autocast"), [("wav2vec2", True), ("vit", True), ("swin", True), ("llama", False)])
def test_presets_work_offline(name, autocast):
    expected = GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True, use_torch_autocast=autocast)
    assert GaudiConfig.from_pretrained(f"Habana/{name}") == expected


def test_an_hmp_file_migrates_to_autocast_with_one_notice(tmp_path, capsys):
    config = load(tmp_path, HMP_FILE)
    assert config.use_torch_autocast
    assert config.use_fused_adam
    assert {"conv1d", "gelu", "add", "softmax"} <= set(config.autocast_bf16_ops)
    assert {"log_softmax", "div", "cross_entropy_loss"} <= set(config.autocast_fp32_ops)
    assert not set(config.autocast_bf16_ops) & set(config.autocast_fp32_ops)
    assert capsys.readouterr().err.count("note:") == 1

    config.save_pretrained(tmp_path)
    assert GaudiConfig.from_pretrained(tmp_path) == config
    assert capsys.readouterr().err == ""


def test_hmp_on_wins_over_autocast_off_and_hmp_off_changes_nothing(tmp_path):
    assert load(tmp_path, {"use_habana_mixed_precision": True, "use_torch_autocast": False}).use_torch_autocast
    assert load(tmp_path, HMP_FILE | {"use_habana_mixed_precision": False}) == GaudiConfig(use_fused_adam=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"use_fused_adamw": True}, "unknown key 'use_fused_adamw'. Did you mean use_fused_adam"),
        ({"zzz": 1}, "The keys are use_fused_adam"),
        ({"use_fused_adam": "false"}, "use_fused_adam must be true or false"),
        ({"autocast_bf16_ops": "mm"}, "must be a list of op names"),
        ({"hmp_fp32_ops": ["mm\n"]}, "must be a list of op names"),
        (["mm"], "one JSON object"),
    ],
)
def test_bad_content_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "message"), [("no.json", "does not exist"), ("Habana/wav2vec", "mean Habana/wav2vec2")]
)
def test_a_missing_config_is_named(name, message):
    with pytest.raises(UserError, match=message):
        GaudiConfig.from_pretrained(name)


def written_lists(config, tmp_path):
    config.write_bf16_fp32_ops_to_text_files(tmp_path / "bf16.txt", str(tmp_path / "fp32.txt"))
    return (tmp_path / "bf16.txt").read_bytes().decode(), (tmp_path / "fp32.txt").read_bytes().decode()


def test_op_list_files_have_one_op_a_line(tmp_path):
    config = GaudiConfig(autocast_bf16_ops=["mm", "conv1d"], autocast_fp32_ops=["softmax"])
    assert written_lists(config, tmp_path) == ("mm\nconv1d\n", "softmax\n")


def test_an_unset_list_is_written_as_the_default(tmp_path):
    assert [text.split() for text in written_lists(GaudiConfig(), tmp_path)] == [DEFAULT_BF16_OPS, DEFAULT_FP32_OPS]


def test_an_op_moved_to_fp32_leaves_the_bf16_list(tmp_path):
    bf16, _ = written_lists(GaudiConfig(autocast_fp32_ops=["softmax"]), tmp_path)
    assert set(DEFAULT_BF16_OPS) - set(bf16.split()) == {"softmax"}


def test_configure_sets_the_environment_and_keeps_the_users_list(monkeypatch):
    monkeypatch.setattr(os, "environ", {LIST_VARIABLES[1]: "mine.txt"})
    monkeypatch.delitem(sys.modules, "habana_frameworks.torch", raising=False)
    configure(GaudiConfig(autocast_bf16_ops=["mm"], autocast_fp32_ops=["exp"]), lazy=True)
    assert os.environ[MODE_VARIABLE] == "1"
    assert Path(os.environ[LIST_VARIABLES[0]]).read_text() == "mm\n"
    assert os.environ[LIST_VARIABLES[1]] == "mine.txt"
