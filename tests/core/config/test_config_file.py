import json
import re
import shlex

import pytest

from gaudi_audio import cli
from gaudi_audio.arguments import AsrArguments, ClassifyArguments, PredictArguments
from gaudi_core import UserError
from gaudi_core.config.parsing import parse
from gaudi_llm import cli as llm
from gaudi_vision import cli as vision

YAML = """# a comment
learning_rate: 5e-5
bf16: yes
save_strategy: no
max-steps: 1_000
class_names: [no, 01, 1.10, --x, café, ~]
train_dir: ~
output_dir: 1e-4
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs:
  min_lr: 1e-6
---
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flags(line, kind=ClassifyArguments):
    return parse(kind, shlex.split(line), "test")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_values_mean_what_they_do_on_the_command_line(tmp_path, encoding):
    (tmp_path / "a.yaml").write_text(YAML, encoding, newline="\r\n")
    args = flags("--config a.yaml")
    assert (args.learning_rate, args.bf16, args.save_strategy, args.max_steps) == (5e-5, True, "no", 1000)
    assert (args.class_names, args.train_dir, args.output_dir) == (
        ["no", "01", "1.10", "--x", "café", "~"],
        None,
        "1e-4",
    )
    assert args.lr_scheduler_kwargs == {"min_lr": 1e-6}
    assert "learning_rate" in args.given_names()


@pytest.mark.parametrize("line", ["--config a.json {}", "{} --config=a.json", "a.json {}"])
def test_typed_flags_win_wherever_they_stand(tmp_path, line):
    content = {"model_name_or_path": "m", "seed": 1, "bf16": True, "report_to": ["a", "b"], "max_steps": 7}
    (tmp_path / "a.json").write_text(json.dumps(content))
    typed = "--seed 2 --report_to none --no_bf16"
    assert flags(line.format(typed), AsrArguments) == flags(
        f"--model_name_or_path m --max_steps 7 {typed}", AsrArguments
    )


def test_a_later_file_wins_and_operands_stay_operands(tmp_path):
    (tmp_path / "a.yml").write_text("model_name_or_path: m\nlanguage: no\nbf16: true")
    (tmp_path / "b.yml").write_text("model_name_or_path: n")
    args = flags("rows.json --config a.yml --config b.yml x.wav", PredictArguments)
    assert (args.model_name_or_path, args.language, args.files) == ("n", "no", ["rows.json", "x.wav"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lerning_rate: 1", "a.yaml has the unknown key lerning_rate. Did you mean learning_rate?"),
        ("lerning_rate:", "unknown key lerning_rate"),
        ("seed: many", "a.yaml: argument --seed: invalid int value: 'many'"),
        ("learning_rate: [1e-3, 1e-4]", "learning_rate takes one value, and has 2"),
        ("seed: 1\nseed: 2", "line 2: seed is given twice"),
        ("eval_strategy: no\nevaluation_strategy: epoch", "sets eval_strategy a second time"),
        ("seed: 1\n\tbf16: true", "line 2 is not valid YAML"),
        ("seed: 1\n---\nseed: 2", "a.yaml holds 2 documents"),
        ("--seed 1", "must have a line for each flag"),
        ("", "must have a line for each flag"),
        ("a: &a [1]\nb: [*a, *a]", "an alias repeats"),
        ("a: " + "[" * 5000, "is not YAML"),
        ("output_dir: caf\udce9", "not YAML in UTF-8"),
        ("#" * 2**21, "over 1 MB"),
        (None, "Cannot read a.yaml"),
    ],
    ids=lambda each: str(each)[:20].encode(errors="replace").decode(),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "a.yaml").write_text(content, errors="surrogateescape")
    assert cli.main(["classify", "--config", "a.yaml"]) == 2
    assert message in capsys.readouterr().err


def test_a_key_with_no_value_takes_an_earlier_one_back(tmp_path):
    (tmp_path / "a.yaml").write_text("max_train_samples: 8\nseed: 1")
    args = flags("""--config a.yaml --config '{"max_train_samples": null}'""")
    assert (args.max_train_samples, args.seed) == (None, 1)


def test_a_tilde_is_the_home_folder_unless_a_run_has_made_one(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    (tmp_path / "a.yaml").write_text("output_dir: ~/out")
    assert flags("--config a.yaml").output_dir == "/home/me/out"
    (tmp_path / "~" / "out").mkdir(parents=True)
    assert flags("--config a.yaml").output_dir == "~/out"


def test_json_that_the_first_release_took_is_taken_with_notes(tmp_path, capsys):
    twice = '"seed": 1, "seed": 2, "evaluation_strategy": "no", "eval_strategy": "epoch"'
    (tmp_path / "args.json").write_text(f'{{{twice}, "tpu_num_cores": null, "debug": []}}', "utf-8-sig")
    assert flags("args.json") == flags("--seed 2 --eval_strategy epoch")
    said = capsys.readouterr().err
    for note in "seed is given twice", "sets eval_strategy a second time", "tpu_num_cores has no value":
        assert note in said


@pytest.mark.parametrize("name", ["a" * 300, "a" * 300 + ".yaml", "~no-such-user/a.yaml"], ids=len)
def test_a_name_that_no_file_can_have_is_a_mistake(name):
    assert cli.main(["classify", "--config", name]) == 2


def test_a_record_names_its_tokens_and_its_launcher(tmp_path, capsys):
    arguments = flags("--seed 1").to_dict() | {"token": "a secret"}
    record = {"format_version": 1, "arguments": arguments, "given": ["hub_token"], "world_size": 8}
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert flags("--config run.json") == flags("--seed 1")
    said = capsys.readouterr().err
    assert all(note in said for note in ("--token", "--hub_token", "A launcher started the 8 processes"))


def test_config_is_still_short_for_config_name(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "wav2vec2", "transformers_version": "5"}')
    for value in ("config.json", ".", "facebook/wav2vec2-base"):
        assert flags(f"--config {value}").config_name == value
        assert "--config is taken for --config_name" in capsys.readouterr().err


def test_a_record_repeats_its_run_and_not_its_consent_to_overwrite(classify, capsys):
    first = classify("--do_train", "--max_steps=2", "--overwrite_output_dir", "--seed=42")
    record = str(first.path / "run.json")
    assert cli.main(["classify", "--config", record, "--output_dir", "again"]) == 0
    assert "run.json: --overwrite_output_dir. Give" in capsys.readouterr().err
    weights = "model.safetensors"
    assert (first.path / weights).read_bytes() == (first.path.with_name("again") / weights).read_bytes()
    given = flags(f"--config {record}").given_names()
    assert ("seed" in given, "logging_steps" in given) == (True, False)
    with pytest.raises(UserError, match="record of another command"):
        flags(f"--config {record}", AsrArguments)


def test_a_record_that_does_not_say_what_was_given_gives_what_was_changed(tmp_path):
    args = flags("--model_name_or_path m --do_train --layerdrop 0.5", AsrArguments)
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "arguments": args.to_dict()}))
    again = flags("--config run.json", AsrArguments)
    assert (again, again.whisper_overrides()) == (args, args.whisper_overrides())


EXAMPLES = [(each, name) for each in (cli, vision, llm) for name, command in each.COMMANDS.items() if name != "demo"]


@pytest.mark.parametrize(("program", "name"), EXAMPLES)
def test_help_is_short_and_starts_with_an_example_that_parses(program, name, capsys):
    assert program.main([name, "--help"]) == 0
    short = capsys.readouterr().out
    example = re.search(r"example:\n\n(.*?)\n\n", short, re.DOTALL)[1].replace("\\\n", "")
    parse(program.COMMANDS[name].arguments, shlex.split(example)[2:], name)
    assert len(short.splitlines()) <= 50
    assert program.main([name, "--help_all"]) == 0
    listed = set(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE))
    assert listed == {each.name for each in program.COMMANDS[name].arguments.flags() if not each.info.positional}
