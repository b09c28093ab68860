"""What the page is given of a run's tables."""

import random
import tracemalloc
from collections import Counter

import pytest

from gaudi_report.mistakes import read_mistakes
from gaudi_report.runs import Run
from tests.launching import write_json
from tests.reports import thumbnail, write_classified, write_run


@pytest.fixture
def folder(tmp_path):
    return write_run(tmp_path, {})


@pytest.mark.parametrize(("classes", "dense"), [(30, True), (120, True), (120, False)])
def test_confusions_are_the_most_frequent_wrong_pairs(folder, classes, dense):
    names, rng = ['a "b", c', "two\nlines", "=1", "0", *map("n{}".format, range(classes - 4))], random.Random(0)
    wrong = [(label, found) for label in names[:6] for found in names[:4] + names[-2:] if label != found]
    counts = Counter(dict(zip(wrong, rng.sample(range(2, 110), len(wrong)), strict=True)))
    pairs = [*counts.elements(), *zip(names, names, strict=True), *[("0", "0")] * 200]
    write_classified(folder, "eval", [("file", *pair, 0.5) for pair in pairs], dense)
    found = read_mistakes(Run.read(folder), "eval")
    assert found.confusions == [(*pair, count) for pair, count in counts.most_common(20)]
    assert (len(found.worst), len(found.weakest), found.classes) == (24, 20, classes)
    if classes > 100:
        assert found.matrix is None
    else:
        total = Counter(pairs)
        assert found.matrix == (sorted(names), [[total[one, two] for two in sorted(names)] for one in sorted(names)])


def test_a_dense_matrix_is_never_held(folder):
    lines = (f"{at},{'0,' * at}3{',0' * (1999 - at)}\n" for at in range(2000))
    (path := folder / "eval_confusion.csv").write_text(f",{','.join(map(str, range(2000)))}\n{''.join(lines)}")
    tracemalloc.start()
    try:
        assert read_mistakes(Run.read(folder), "eval").confusions == []
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("table", "order"),
    [
        ("label,rows,correct,accuracy\na,2,2,1.0\nb,2,1,0.5\nc,4,2,0.5", "cba"),
        ("label,rows,accuracy,f1\na,0,,0.0\nb,2,1.0,0.4\nc,2,0.5,0.6", "bca"),
        ("label,mse,pearson\na,0.1,\nb,2.0,0.5", "ba"),
    ],
)
def test_the_weakest_come_first(folder, table, order):
    (folder / "test_per_class.csv").write_text(table)
    assert [row["label"] for row in read_mistakes(Run.read(folder), "test").weakest] == list(order)


@pytest.mark.parametrize("uri", ["a.png", "data:text/html;base64,AA==", "data:image/svg+xml;base64,AA==", 1, '{}"x'])
def test_a_thumbnail_is_an_embedded_picture_of_its_own_row(folder, uri):
    write_classified(folder, "eval", [("0", "a", "a", 1), ("1", "a", "b", 1), ("2", "b", "a", 1)])
    uri = uri.format(thumbnail()) if isinstance(uri, str) else uri
    write_json(folder / "eval_thumbnails.json", {"1": uri, "2": thumbnail()})
    found = read_mistakes(Run.read(folder), "eval")
    assert [(each.row["file"], each.thumbnail) for each in found.worst] == [("1", None), ("2", thumbnail())]
    assert found.refused_thumbnails == 1
