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
from tests.reports import thumbnail, write_classified, write_run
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


def show(browser, page):
    browser.get(page.as_uri())
    # In case `get` returns before the page is there.
    loaded = f"return location.href == '{page.as_uri()}' && document.readyState == 'complete'"
    WebDriverWait(browser, 60).until(lambda each: each.execute_script(loaded))


def assert_it_stands_alone(browser):
    assert not browser.find_elements("css selector", "body img:not(.cards img), body i, body b")
    assert len(texts(browser, "script")) == 2
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []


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
    show(browser, tmp_path / "report.html")

    figures = {texts(each, "figcaption")[0]: each for each in browser.find_elements("css selector", "figure")}
    points = {title: len(texts(figure, ".scatterlayer .point")) for title, figure in figures.items()}
    expected = dict.fromkeys(["Training loss", "Learning rate", "Seconds per step"], 12)
    expected |= {"eval_macro_f1": 2, "eval_balanced_accuracy": 2}
    assert points == expected | {
        "eval_loss": 3,
        "eval_accuracy": 2,
        "eval_wer": 1,
        "eval_cer": 1,
        "Confusion matrix": 0,
    }
    drawn = "return arguments[0].querySelector('[data-figure]').data.map(line => line.y)"
    lines = browser.execute_script(drawn, figures["Training loss"])
    assert lines == [first.logged("loss"), second.logged("loss")]

    matrix = figures["Confusion matrix"]
    assert sorted(texts(matrix, ".xtick")) == sorted(texts(matrix, ".ytick")) == sorted(LABELS.values())
    assert sum(map(int, texts(matrix, ".heatmap-label"))) == 12
    assert texts(browser, "header span") == ["<i>one", '"two']
    worst = second.table("eval_predictions.csv")[0]
    assert texts(browser, ".transcripts td")[:3] == [worst["file"], worst["reference"], worst["prediction"]]
    assert "plain attention" in texts(browser, ".differs td")
    assert_it_stands_alone(browser)


@pytest.mark.slow
def test_a_sweep_leads_with_quality_and_shows_its_mistakes(browser, tmp_path):
    cat, dog, fox = LABELS.values()
    rows = [('"><b>.png', cat, dog, 0.9), ("b.png", fox, dog, 0.8), ("c.png", cat, dog, 0.7), ("d.png", dog, dog, 1)]
    for name, accuracy, rate in (("slow", 0.5, 1e-5), ("good", 0.9, 1e-4), ("<i>wild", 0.7, "<b>")):
        run = write_run(tmp_path / name, {"eval_accuracy": accuracy, "test_accuracy": 1 - accuracy}, learning_rate=rate)
        write_classified(run, "eval", rows)
    good = tmp_path / "good"
    write_json(good / "trainer_state.json", {"best_global_step": 4, "best_metric": 0.25})
    (good / "checkpoint-4").mkdir()
    write_json(good / "eval_thumbnails.json", {"0": thumbnail(), "1": "other.png", "3": thumbnail()})
    write_classified(good, "test", [("e.png", dog, cat, 0.600001)])
    runs = [str(tmp_path / name) for name in ("slow", "good", "<i>wild", "late")]
    assert main(["html", *runs, "--output", str(tmp_path / "sweep.html")]) == 0
    show(browser, tmp_path / "sweep.html")

    assert texts(browser, "h1, h2")[:2] == ["Quality", "Mistakes"]
    assert texts(browser, ".ranking .name") == ["good", "<i>wild", "slow"]
    best = ["1", "good", "0.9", "0.1", "learning_rate 0.0001", "checkpoint-4 (eval_loss 0.25)"]
    assert texts(browser, ".ranking .first td") == best
    assert any(note.startswith("late has no results yet") for note in texts(browser, ".note"))

    validation, test, *others = browser.find_elements("css selector", ".split")
    assert [each.get_property("open") for each in (validation, test, *others)] == [True, False, False, False]
    assert texts(validation, ".cards .file") == ['"><b>.png', "b.png", "c.png"]
    assert (texts(validation, ".label"), texts(validation, ".prediction")) == ([cat, fox, cat], [dog] * 3)
    assert [each.get_property("naturalWidth") for each in browser.find_elements("css selector", "img")] == [8]
    assert texts(validation, ".note")[0].endswith("image: 1.")
    assert texts(validation, ".labels td:first-child") == [cat, fox, dog]
    assert texts(validation, ".unpredicted td:first-child") == [cat, fox]
    test.find_element("css selector", "summary").click()
    WebDriverWait(browser, 60).until(lambda _: texts(test, ".heatmap-label"))
    assert texts(test, ".mistakes td") == ["e.png", dog, cat, "0.6"]

    size = browser.get_window_size()
    browser.set_window_size(400, 800)
    fits = "return document.documentElement.scrollWidth <= innerWidth && innerWidth < 700"
    WebDriverWait(browser, 60).until(lambda each: each.execute_script(fits))
    browser.set_window_size(**size)
    assert_it_stands_alone(browser)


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


def test_a_regression_of_images_shows_errors_and_no_confidence(folder):
    (folder / "eval_predictions.csv").write_text("file,label,prediction,error\na.png,1,3.5,2.5")
    write_json(folder / "eval_thumbnails.json", {"0": thumbnail()})
    assert main(["html", "run"]) == 0
    body = (folder.parent / "report.html").read_text().rpartition("<body>")[2]
    assert ("The largest errors" in body, ">2.5<" in body, "confiden" in body) == (True, True, False)


def test_fallbacks_are_named_and_many_classes_give_confusions_and_no_matrix(folder):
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
    assert "<td>class119.</td><td>class0.</td><td>1</td>" in page
    assert ("class118." in page, "Confusion matrix" in page) == (False, False)


@pytest.mark.parametrize(
    ("name", "content", "output", "cause"),
    [
        ("trainer_state.json", '{"log_history": [1]}', "a.html", "must be a list of objects"),
        ("eval_confusion.csv", ",a\na,many", "a.html", "a row of counts"),
        ("eval_predictions.csv", "file;reference\na;b", "a.html", "not the comma-separated table"),
        ("test_confusion.csv", ",a,b\na,1,0", "a.html", "a row of counts"),
        ("eval_confusion.csv", ",a,b\na,1\nb,0,1", "a.html", "a row of counts"),
        ("eval_confusion_pairs.csv", "label,prediction,rows\na,b,many", "a.html", "'many' for a count"),
        ("eval_per_class.csv", "label,rows,accuracy\na,1,high", "a.html", "is no number"),
        ("eval_per_class.csv", "label,rows,accuracy\na,1", "a.html", "row 1 has 2 cells"),
        ("eval_thumbnails.json", "[]", "a.html", "one JSON object"),
        ("run.json", "{}", "run/run.json", "must end in .html"),
        ("run.json", "{}", "missing/a.html", "Cannot write"),
    ],
)
def test_bad_input_is_named(folder, capsys, name, content, output, cause):
    (folder / name).write_text(content)
    assert main(["html", "run", "--output", output]) == 2
    assert cause in capsys.readouterr().err
    assert (folder / name).read_text() == content
