"""From a table's cells to the head's config and the rows' targets."""

import json
from dataclasses import dataclass, replace

import pytest
from transformers import PretrainedConfig, PvtConfig

from gaudi_core import UserError
from gaudi_core.config.arguments import DataArguments
from gaudi_core.config.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelArguments
from gaudi_core.data.labels import mark_unknown_labels
from gaudi_core.data.media import MediaReader
from gaudi_core.data.splits import read_split
from gaudi_core.recipes.classification import label_names, label_targets, settle_labels
from tests.core.data.test_sources import LAYOUT, touch

TAGS = (MULTI_LABEL, ["sea", "sky"], [[1, 0], [1, 1], [0, 1], [0, 0]])
NUMBERED = (MULTI_LABEL, ["0", "1"], TAGS[2])
SCORES = (REGRESSION, ["label"], [[1.25], [-2.5], [3], [0]])


@dataclass(kw_only=True)
class Flags(LabelArguments, DataArguments):
    do_train: bool = True


def settle(config=None, layout=LAYOUT, **flags):
    """The kind of problem, the outputs' names, and each row's target or fault."""
    args, config = Flags(**flags), config or PretrainedConfig()
    split = read_split("train", args, MediaReader(replace(layout, labels=args)), None, None)
    (split,) = settle_labels(config, {"train": split}, args).values()
    rows = mark_unknown_labels(split.rows, label_names(config))
    targets = [row.fault or target for row, target in zip(rows, label_targets(config, rows).tolist(), strict=True)]
    return config.problem_type, label_names(config), targets


@pytest.fixture
def table(tmp_path):
    """`cells` is a list for a JSON file, or the lines of a TSV file with / between them."""

    def read(cells, header="label", **flags):
        if isinstance(cells, list):
            path, lines = tmp_path / "a.jsonl", [json.dumps({"audio": "a.wav", "label": each}) for each in cells]
        else:
            path, lines = tmp_path / "a.tsv", [f"audio\t{header}", *(f"a.wav\t{each}" for each in cells.split("/"))]
        path.write_text("\n".join(lines), encoding="utf-8")
        return settle(train_file=str(path), **flags)

    return read


@pytest.mark.parametrize(
    ("cells", "flags", "expected"),
    [
        ([["sea"], ["sky", "sea"], ["sky"], []], {}, TAGS),
        (["sea", ["sky", "sea"], "sky", []], {}, TAGS),
        ("['sea']/['sky', 'sea']/['sky']/[]", {}, TAGS),
        ('["sea"]/["sea","sky"]/["sky"]/[]', {}, TAGS),
        ("['sea']/['sea' 'sky']/['sky']/[]", {}, TAGS),
        ("('sea',)/{'sea', 'sky'}/sky/[ ]", {}, TAGS),
        ("[sea]/[sea, sky]/[sky]/[]", {}, TAGS),
        ("sea/sea; sky;/sky/[]", {"problem_type": MULTI_LABEL}, TAGS),
        ("sea/sea|sky/sky/[]", {"problem_type": MULTI_LABEL}, TAGS),
        ("sea/sky sea/sky/[]", {"label_separator": " "}, TAGS),
        ("1\t0/1\t1/0\t1/0\t0", {"header": "sea\tsky"}, TAGS),
        ("7\tTRUE\tno/8\t1.0\tYes/9\tFalse\ty/9\t0\t0", {"header": "id\tsea\tsky"}, TAGS),
        ("x\t/x\tx/\tx/\t", {"header": "sea\tsky"}, TAGS),
        ("1\t-1/1\t1/-1\t1/-1\t-1", {"header": "sea\tsky"}, TAGS),
        ("a\t1\t0/b\t1\t1/a\t0\t1/b\t0\t0", {"header": "label\tsea\tsky", "label_columns": ["sea,sky"]}, TAGS),
        ("sea\t/sky\tsea/sky\t/\t", {"header": "first\tsecond", "label_columns": ["first", "second"]}, TAGS),
        ([[0], [1, 0], [1], []], {}, NUMBERED),
        (TAGS[2], {}, NUMBERED),
        ([[True, False], [True, True], [False, True], [False, False]], {}, NUMBERED),
        ("[1. 0.]/[1. 1.]/[0. 1.]/[0. 0.]", {}, NUMBERED),
        ([[10, 2], [2, 3]], {}, (MULTI_LABEL, ["2", "3", "10"], [[1, 0, 1], [1, 1, 0]])),
        ("['a, b', \"it's\"]/['a, b']", {}, (MULTI_LABEL, ["a, b", "it's"], [[1, 1], [1, 0]])),
        ([[0.25, 1], [0, 0.5]], {"problem_type": MULTI_LABEL}, (MULTI_LABEL, ["0", "1"], [[0.25, 1], [0, 0.5]])),
        ([1.25, -2.5, 3, 0], {}, SCORES),
        ("1.25/\N{MINUS SIGN}25e-1/3/0", {}, SCORES),
        ("1,25/-2,5/3/0", {"problem_type": REGRESSION}, SCORES),
        ("1,250.5/1.250,5/1 250,5/2", {}, (REGRESSION, ["label"], [[1250.5]] * 3 + [[2]])),
        ("7/30", {"problem_type": REGRESSION}, (REGRESSION, ["label"], [[7], [30]])),
        ([[0.5, 2], [1, 0]], {}, (REGRESSION, ["0", "1"], [[0.5, 2], [1, 0]])),
        ("0,5\t1/0\t1", {"header": "v\ta", "label_columns": ["v", "a"]}, (REGRESSION, ["v", "a"], [[0.5, 1], [0, 1]])),
        ("10/9/10", {}, (SINGLE_LABEL, ["9", "10"], [1, 0, 1])),
        ("1.0/2.0", {}, (SINGLE_LABEL, ["1.0", "2.0"], [0, 1])),
        ("1.5/2.5", {"problem_type": SINGLE_LABEL}, (SINGLE_LABEL, ["1.5", "2.5"], [0, 1])),
        ("[noise]/[door slam]", {}, (SINGLE_LABEL, ["[door slam]", "[noise]"], [1, 0])),
        ("tench, Tinca tinca/cod", {}, (SINGLE_LABEL, ["cod", "tench, Tinca tinca"], [1, 0])),
        ([["b"], ["a"]], {"problem_type": SINGLE_LABEL}, (SINGLE_LABEL, ["a", "b"], [1, 0])),
        ("0\t1/1\t0", {"header": "b\ta", "problem_type": SINGLE_LABEL}, (SINGLE_LABEL, ["b", "a"], [1, 0])),
    ],
)
def test_each_spelling_gives_its_targets(table, cells, flags, expected):
    assert table(cells, **flags) == expected


@pytest.mark.parametrize(
    ("cells", "flags", "message"),
    [
        ("sea/sea;sky", {}, "'sea;sky' may be several labels.*--problem_type"),
        ("sky, sea/sea, sky", {}, "may be several labels"),
        ("1,25/2,5", {}, "'1,25' may be a number with a decimal comma.*--problem_type"),
        ("a;b/c,d", {"problem_type": MULTI_LABEL}, "',' and ';'.*--label_separator"),
        ([[], []], {}, "has no labels"),
        ("1.5/2.5", {"header": "score"}, "no column 'label'.*--label_column_name, or several with --label_columns"),
        ("1\t0", {"header": "a\tb", "label_columns": ["a", "c"]}, "no column 'c'.*--label_columns"),
        (
            "a",
            {"label_columns": ["a"], "layout": replace(LAYOUT, target=replace(LAYOUT.target, is_given=True))},
            "Both",
        ),
        ("a", {"label_separator": ";", "problem_type": REGRESSION}, "contradicts"),
        ("dog cat/dog/cat", {"problem_type": MULTI_LABEL}, "--label_separator ' '"),
        ("0\tf\t/1\tm\t", {"header": "down_votes\tgender\tsegment"}, "--label_column_name"),
        ("sad\t1\t0/sad\t0\t1/glad\t1\t1/glad\t0\t0", {"header": "mood\tmale\tvalid"}, "may be the classes in mood"),
    ],
)
def test_what_is_ambiguous_or_absent_names_a_flag(table, cells, flags, message):
    with pytest.raises(UserError, match=message):
        table(cells, **flags)


@pytest.mark.parametrize(
    ("cells", "flags", "fault"),
    [
        ("1.5/2.5/NA", {}, "its label 'NA' is not a plain number"),
        ("1.5/2.5/inf", {}, "not a plain number"),
        ("7/1,250", {"problem_type": REGRESSION}, "'1,250' is not a plain number"),
        ([1.5, 2.5, float("nan")], {}, "it has no label"),
        ("['a']/['b']/['a', 'b'", {}, "are not a whole list"),
        ([["a"], ["b"], None], {}, "write [] if none applies"),
        ([["a"], ["b"], [["c"]]], {}, "not a value or a list of values"),
        ([[0, 1, 1], [1, 0, 0], [0, 1]], {}, "it has 2 values, not 3"),
        ([["a"], ["b"], ["a", "b"]], {"problem_type": SINGLE_LABEL}, "it has 2 labels"),
        ("1\t0/0\t1/1\t", {"header": "a\tb"}, "its b is '', not 0 or 1"),
        ("1\t0/0\t1/1\t-1", {"header": "a\tb"}, "its b is '-1', not 0 or 1"),
        ("1\t0/0\t1/1\tO", {"header": "a\tb"}, "its b is 'O', not 0 or 1"),
    ],
)
def test_a_bad_cell_is_a_fault_of_its_row_alone(table, cells, flags, fault):
    *good, bad = table(cells, **flags)[2]
    assert fault in bad
    assert not any(isinstance(each, str) for each in good)


@pytest.mark.parametrize(
    ("cells", "note"),
    [
        ("1.5/2.5", "This is a regression of label. That follows from the training labels, and --problem_type"),
        ([["a"], ["a", "b"]], "multi-label classification, with up to 2 of a, b in a row"),
        ("23/71/45", "The 3 training labels make 3 classes. If they are measurements"),
        ("1.5 kg/2 kg/9 kg", "--problem_type regression"),
        ("haze/haze road/road", "add --label_separator ' '"),
        ("a;b/a;c", "add --label_separator ';'"),
        ("/".join(map(str, [*range(30)] * 3)), None),
        ("traffic light/light/street sign", None),
    ],
)
def test_a_choice_is_announced_and_plain_classes_are_not(table, capsys, cells, note):
    table(cells)
    said = capsys.readouterr().err
    assert note in said if note else said == ""


def test_evaluation_follows_the_model(table, capsys):
    def evaluate(cells, problem=MULTI_LABEL, names=("sky", "sea", "a, b"), **flags):
        config = PretrainedConfig(id2label=dict(enumerate(names)), problem_type=problem)
        return table(cells, config=config, do_train=False, **flags)[2]

    assert evaluate("sea/a, b/sky;sea") == [[0, 1, 0], [0, 0, 1], [1, 1, 0]]
    assert "'fog' is not among the classes" in evaluate("['sea', 'fog']")[0]
    assert evaluate("1\t\t0\t1", names=["sky", "sea"], header="SEA\tspare\tSky\tfog") == [[0, 1]]
    assert "not scored: spare, fog" in capsys.readouterr().err
    assert evaluate([[0, 1]], names="210") == [[0, 1, 1]]
    assert evaluate([[0, 1, 1]], names="210") == [[1, 1, 0]]
    assert evaluate("3/4", None, ["LABEL_0"]) == [[3], [4]]
    assert evaluate("sea", None, problem_type=MULTI_LABEL) == [[0, 1, 0]]
    with pytest.raises(UserError, match="no column for the label 'a, b'"):
        evaluate("1\t0", header="sea\tsky")
    with pytest.raises(UserError, match="The model is for multi_label_classification"):
        evaluate("1", problem_type=REGRESSION)


def test_a_data_set_keeps_its_declared_classes_and_finds_its_columns(tmp_path):
    import datasets

    tags = datasets.Sequence(datasets.ClassLabel(names=["sky", "fog", "sea"]))
    cells = {"audio": ["a.wav"] * 2, "label": [[0, 1], [1, 0]], "sea": [True, False], "sky": [0, 1], "x": [b"0", b"1"]}
    whole = datasets.Dataset.from_dict(cells).cast_column("label", tags)
    datasets.DatasetDict(train=whole, marks=whole.remove_columns("label")).save_to_disk(tmp_path)
    assert settle(dataset_name=str(tmp_path)) == (MULTI_LABEL, ["sky", "fog", "sea"], [[1, 1, 0]] * 2)
    assert settle(dataset_name=str(tmp_path), train_split_name="marks") == (*TAGS[:2], [[1, 0], [0, 1]])


def test_a_config_that_keeps_its_own_count_of_labels_follows_too(table):
    assert table("a/b/c", config=(config := PvtConfig())) == (SINGLE_LABEL, ["a", "b", "c"], [0, 1, 2])
    assert config.num_labels == 3


def test_folders_are_classes_unless_a_flag_says_otherwise(tmp_path):
    touch(tmp_path, "1.5/a.wav", "2.5/a.wav")
    assert settle(train_dir=str(tmp_path)) == (SINGLE_LABEL, ["1.5", "2.5"], [0, 1])
    assert settle(train_dir=str(tmp_path), problem_type=REGRESSION) == (REGRESSION, ["score"], [[1.5], [2.5]])
    with pytest.raises(UserError, match="leave out --label_columns"):
        settle(train_dir=str(tmp_path), label_columns=["a", "b"])


@pytest.mark.parametrize("empty", ["()", "{}", "set()"])
def test_an_empty_tuple_or_set_is_no_label(table, empty):
    assert table(f"('sea',)/('sea', 'sky')/{{'sky'}}/{empty}") == TAGS


@pytest.mark.parametrize(
    ("flag", "header", "cells"), [("class_names", "label", "cat/dog"), ("label_columns", "cat\tdog", "1\t0/1\t1/0\t1")]
)
def test_an_order_that_the_checkpoint_overrules_is_announced(table, capsys, flag, header, cells):
    def order(given, config=None):
        names = table(cells, header, config=config, **{flag: given})[1]
        return names, f"The order of --{flag} has no effect" in capsys.readouterr().err

    assert order(["dog", "cat"]) == (["dog", "cat"], False)
    assert order(["cat", "dog"], PretrainedConfig(id2label={0: "cat", 1: "dog"})) == (["cat", "dog"], False)
    assert order(["dog", "cat"], PretrainedConfig(id2label={0: "cat", 1: "dog"})) == (["cat", "dog"], True)
