"""Word and character error rates, and other metrics through `evaluate`."""

from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import jiwer

from gaudi_audio.arguments import AsrArguments
from gaudi_core.common.errors import UserError, first_line
from gaudi_core.common.files import write_table
from gaudi_core.storage.output import PREDICTIONS_NAME

BUILT_IN = ("wer", "cer")


class Transcript(NamedTuple):
    file: str
    reference: str
    prediction: str
    word_errors: int
    character_errors: int

    @classmethod
    def score(cls, file: str, reference: str, prediction: str) -> "Transcript":
        alignments = jiwer.process_words(reference, prediction), jiwer.process_characters(reference, prediction)
        words, characters = (each.substitutions + each.deletions + each.insertions for each in alignments)
        return cls(file, reference, prediction, words, characters)


def error_rates(transcripts: Sequence[Transcript]) -> dict[str, float]:
    """All edits over all reference words or characters. Where there are none, over one."""
    words = sum(len(each.reference.split()) for each in transcripts)
    characters = sum(len(each.reference) for each in transcripts)
    return {
        "wer": sum(each.word_errors for each in transcripts) / max(words, 1),
        "cer": sum(each.character_errors for each in transcripts) / max(characters, 1),
    }


class LoadedMetric:
    """A name on the Hub or a local path, for the `evaluate` library."""

    def __init__(self, source: str, trusts_remote_code: bool) -> None:
        self._name = Path(source).stem
        is_local = Path(source).is_file() or Path(source, f"{Path(source).name}.py").is_file()
        if not (is_local or trusts_remote_code):
            raise UserError(
                f"Cannot use --eval_metrics {source}: there is no such script here, and one from the Hub is code. "
                "Check the path, or add --trust_remote_code."
            )
        try:
            import evaluate
        except ImportError as error:
            raise UserError(
                f"--eval_metrics {source} needs the evaluate library; only wer and cer are built in. "
                "Run `pip install evaluate`."
            ) from error
        try:
            self._metric = evaluate.load(source)
            # A trial now, so that a metric for other inputs does not fail after training.
            self.names = list(self.compute([Transcript.score("", "a small trial run", "a trial run")]))
        except Exception as error:  # it is the user's code, and may raise anything
            raise UserError(
                f"Cannot use --eval_metrics {source}: {first_line(error)}. Check its name or path."
            ) from error

    def compute(self, transcripts: Sequence[Transcript]) -> dict[str, float]:
        result: Any = self._metric.compute(
            predictions=[each.prediction for each in transcripts], references=[each.reference for each in transcripts]
        )
        values = result if isinstance(result, dict) else {self._name: result}
        return {
            name if name == self._name else f"{self._name}_{name}": float(value)
            for name, value in values.items()
            if isinstance(value, Real)
        }


def load_metrics(args: AsrArguments) -> list[LoadedMetric]:
    names = [name for name in args.eval_metrics or () if name not in BUILT_IN and (args.do_eval or args.do_predict)]
    return [LoadedMetric(name, args.trust_remote_code) for name in names]


def score_transcripts(transcripts: Sequence[Transcript], others: Sequence[LoadedMetric]) -> dict[str, float]:
    metrics = error_rates(transcripts)
    for metric in others:
        metrics |= metric.compute(sorted(transcripts))
    return metrics


def write_predictions(folder: Path, transcripts: Sequence[Transcript]) -> None:
    """The worst first."""
    rows = [(*each[:3], *error_rates([each]).values()) for each in sorted(transcripts)]
    rows.sort(key=lambda row: row[3:], reverse=True)
    write_table(folder / PREDICTIONS_NAME, ["file", "reference", "prediction", "wer", "cer"], rows)
