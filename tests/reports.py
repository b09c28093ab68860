"""Output folders as `gaudi-report` finds them, written without training."""

import base64
import io
from collections import Counter

from PIL import Image

from gaudi_core.common.files import write_table
from tests.launching import write_json


def write_run(folder, results, data="a", **arguments):
    """`data` names the validation set. With None it is not recorded."""
    write_json(folder / "all_results.json", results)
    defaults = {"output_dir": str(folder), "metric_for_best_model": "loss", "greater_is_better": None}
    write_json(folder / "run.json", {"arguments": defaults | arguments, "fallbacks": []})
    if data:
        write_data(folder, "eval", data)
    return folder


def write_data(folder, split, name):
    write_json(folder / f"{split}_data.json", {"source": f"set {name}", "rows": 10, "fingerprint": name * 16})


def write_classified(folder, split, rows, dense=True):
    """`rows` are file, label, prediction and confidence."""
    write_table(folder / f"{split}_predictions.csv", ["file", "label", "prediction", "confidence"], rows)
    pairs, true, found = (Counter(map(pick, rows)) for pick in (lambda r: r[1:3], lambda r: r[1], lambda r: r[2]))
    names = sorted(true | found)
    if dense:
        matrix = ([label, *(pairs[label, each] for each in names)] for label in names)
        write_table(folder / f"{split}_confusion.csv", ["label \\ prediction", *names], matrix)
    else:
        counts = ((*pair, count) for pair, count in pairs.most_common())
        write_table(folder / f"{split}_confusion_pairs.csv", ["label", "prediction", "rows"], counts)

    def scores(name):
        right, present, claimed = pairs[name, name], true[name], found[name]
        shares = (right, present), (right, claimed), (2 * right, present + claimed)
        accuracy, precision, f1 = (round(part / whole, 4) if whole else "" for part, whole in shares)
        return name, present, right, accuracy, claimed, precision, f1

    columns = ["label", "rows", "correct", "accuracy", "predicted", "precision", "f1"]
    write_table(folder / f"{split}_per_class.csv", columns, map(scores, names))


def thumbnail():
    Image.new("RGB", (8, 8), "red").save(content := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
