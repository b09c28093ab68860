"""A stand-in for the Hub's metrics. `evaluate.load` finds a copy of this file under each one's name."""

from pathlib import Path

import datasets
import evaluate

NAME = Path(__file__).stem
TEXT = datasets.Value("string")


class StandIn(evaluate.Metric):
    """The share of predictions that equal their references. For `wer`, of those that do not."""

    def _info(self):
        kinds = [datasets.Value("int64") if NAME == "accuracy" else TEXT] * 2
        if NAME == "squad":
            answers = {"text": datasets.List(TEXT), "answer_start": datasets.List(datasets.Value("int64"))}
            kinds = [{"id": TEXT, "prediction_text": TEXT}, {"id": TEXT, "answers": answers}]
        features = datasets.Features(dict(zip(("predictions", "references"), kinds, strict=True)))
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references, use_stemmer=False):
        pairs = list(zip(predictions, references, strict=True))
        if NAME == "squad":
            pairs = [(given["prediction_text"], wanted["answers"]["text"][0]) for given, wanted in pairs]
        share = sum(given == wanted for given, wanted in pairs) / len(pairs)
        return 1 - share if NAME == "wer" else {NAME: share}
