"""`gaudi-report html`, in a real browser."""

import csv
import shutil
import subprocess
import sys

import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from gaudi_report.cli import main
from tests.accidents import files_of_at_most
from tests.launching import write_json
from tests.support import write_sounds

LABELS = {"high": "<script>", "low": "<img src=x onerror=alert(1)>", "middle": "=<b>&amp;"}
FLAGS = ["--do_train", "--do_eval", "--max_steps=6", "--logging_steps=1"]


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs Chromium and its chromedriver")
    options = webdriver.ChromeOptions()
    for argument in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-background-networking"):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def texts(parent, selector):
    return [each.get_property("textContent") for each in parent.find_elements("css selector", selector)]


@pytest.mark.slow
def test_real_runs_are_drawn_and_their_text_stays_text(browser, classify, asr, tmp_path):
    sounds = write_sounds(tmp_path / "sounds", per_class=4, seed=0)
    for name, label in LABELS.items():
        (sounds / name).rename(sounds / label)
    data = ["--train_dir", sounds, "--validation_dir", sounds]
    first = classify(*FLAGS, *data, "--eval_strategy=steps", "--eval_steps=4", out="<i>one", data=False)
    second = asr(*FLAGS, "--torch_compile=False", "--attn_implementation=eager", out='"two')
    code = "import sys; sys.modules['torch'] = None; import gaudi_report.__main__"
    subprocess.run([sys.executable, "-c", code, "html", first.path, second.path], cwd=tmp_path, check=True)
    browser.get((tmp_path / "report.html").as_uri())
    # In case `get` returns before the page is there.
    loaded = "return location.protocol == 'file:' && document.readyState == 'complete'"
    WebDriverWait(browser, 60).until(lambda each: each.execute_script(loaded))

    figures = {texts(each, "figcaption")[0]: each for each in browser.find_elements("css selector", "figure")}
    points = {title: len(texts(figure, ".scatterlayer .point")) for title, figure in figures.items()}
    expected = dict.fromkeys(["Training loss", "Learning rate", "Seconds per step"], 12)
    assert points == expected | {
        "eval_loss": 3,
        "eval_accuracy": 2,
        "eval_wer": 1,
        "eval_cer": 1,
        "Confusion matrix": 0,
    }
    lines = browser.execute_script("return document.querySelector('[data-figure]').data.map(line => line.y)")
    assert lines == [first.logged("loss"), second.logged("loss")]

    matrix = figures["Confusion matrix"]
    assert sorted(texts(matrix, ".xtick")) == sorted(texts(matrix, ".ytick")) == sorted(LABELS.values())
    assert sum(map(int, texts(matrix, ".heatmap-label"))) == 12
    assert texts(browser, "header span") == ["<i>one", '"two']
    worst = second.table("eval_predictions.csv")[0]
    assert texts(browser, ".transcripts td")[:3] == [worst["file"], worst["reference"], worst["prediction"]]
    assert "plain attention" in texts(browser, ".differs td")
    assert not browser.find_elements("css selector", "body img, body i, body b")
    assert len(texts(browser, "script")) == 2
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_json(tmp_path / "run" / "all_results.json", {"eval_loss": float("nan")}).parent


def test_results_alone_make_a_page_that_says_what_is_missing(folder):
    assert main(["html", "run", "run"]) == 0
    page = (folder.parent / "report.html").read_text()
    assert "No training step was logged" in page
    assert "run (2) has no run.json" in page


def test_a_page_that_has_no_room_leaves_the_earlier_one(folder):
    (folder.parent / "report.html").write_text("earlier")
    with files_of_at_most(1000):
        assert main(["html", "run"]) == 2
    assert {path.name: path.read_text() for path in folder.parent.glob("*.html")} == {"report.html": "earlier"}


def test_fallbacks_are_named_and_of_many_classes_the_worst_are_drawn(folder):
    fallback, versions = {"wanted": "bf16", "used": "fp32", "reason": "a <b>"}, {"habana-torch-plugin": "1+simulated"}
    write_json(folder / "run.json", {"fallbacks": [fallback], "versions": versions})
    names = [f"class{index}." for index in range(120)]
    rows = [
        [name, *(int(column == (index if index < 119 else 0)) for column in range(120))]
        for index, name in enumerate(names)
    ]
    with (folder / "eval_confusion.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["", *names], *rows])
    assert main(["html", "run"]) == 0
    page = (folder.parent / "report.html").read_text()
    assert "run used fp32 in place of bf16: a &lt;b&gt;." in page
    assert "run ran on gaudi-sim" in page
    assert ("class119." in page, "class118." in page) == (True, False)


@pytest.mark.parametrize(
    ("name", "content", "output", "cause"),
    [
        ("trainer_state.json", '{"log_history": [1]}', "a.html", "must be a list of objects"),
        ("eval_confusion.csv", ",a\na,many", "a.html", "a row of counts"),
        ("eval_predictions.csv", "file;reference\na;b", "a.html", "not the comma-separated table"),
        ("run.json", "{}", "run/run.json", "must end in .html"),
        ("run.json", "{}", "missing/a.html", "Cannot write"),
    ],
)
def test_bad_input_is_named(folder, capsys, name, content, output, cause):
    (folder / name).write_text(content)
    assert main(["html", "run", "--output", output]) == 2
    assert cause in capsys.readouterr().err
    assert (folder / name).read_text() == content
