"""A tiny model and local data for each example script. Each job writes them and returns the script's flags."""

import json
from typing import NamedTuple

import datasets
import numpy as np
import transformers

from tests import llamas, pictures, support, text_models

SPLITS = {"train": 32, "validation": 9}


class Job(NamedTuple):
    script: str
    write: object
    loader: str
    metric: str


def _runs(count):
    """Runs of the alphabet, of many lengths."""
    rng = np.random.default_rng(count)
    spans = zip(rng.integers(5, 17, count), rng.integers(3, 14, count), strict=True)
    return [text_models.WORDS[start : start + length] for start, length in spans]


def _files(folder, make_row, wrap=None):
    flags = []
    for split, count in SPLITS.items():
        rows = [make_row(number, words) for number, words in enumerate(_runs(count))]
        (folder / f"{split}.json").write_text(json.dumps({wrap: rows} if wrap else rows))
        flags += [f"--{split}_file", folder / f"{split}.json"]
    return flags


def _bert(folder):
    keywords = text_models.job("bert", dropout=0.1)
    config = keywords["model"].config
    config.max_position_embeddings = 32
    transformers.BertForMaskedLM(config).save_pretrained(folder / "model")
    keywords["processing_class"].save_pretrained(folder / "model")
    return ["--max_seq_length=32"]


def glue(folder):
    return _bert(folder) + _files(folder, lambda _, words: {"sentence": " ".join(words), "label": int(words[0] > "f")})


def qa(folder):
    def row(number, words):
        answers = {"text": [words[1]], "answer_start": [2]}
        return {"id": str(number), "question": words[0], "context": " ".join(words), "answers": answers}

    return [*_bert(folder), *_files(folder, row, wrap="data"), "--doc_stride=4"]


def mlm(folder):
    flags = _files(folder, lambda _, words: {"text": " ".join(words)})
    return [*_bert(folder), *flags, "--line_by_line", "--mlm_probability=0.4"]


def clm(folder):
    keywords = text_models.job("gpt2", dropout=0.1)
    for part in ("model", "processing_class"):
        keywords[part].save_pretrained(folder / "model")
    return [*_files(folder, lambda _, words: {"text": " ".join(words)}), "--block_size=16"]


def lora_clm(folder):
    llamas.write_llama(folder / "model")
    flags = ["--max_seq_length=64", "--dataset_concatenation", "--lora_target_modules", "q_proj", "v_proj"]
    for split, count in SPLITS.items():
        flags += [f"--{split}_file", llamas.write_rows(folder / f"{split}.json", llamas.make_rows(count, count))]
    return [*flags, "--attn_implementation=gaudi_fused_sdpa"]


def summarization(folder):
    keywords = text_models.two_sided_job()
    for part in ("model", "processing_class"):
        keywords[part].save_pretrained(folder / "model")
    flags = _files(folder, lambda _, words: {"text": " ".join(words), "summary": " ".join(words[::3])})
    flags += ["--test_file", flags[-1], "--do_predict", "--predict_with_generate", "--num_beams=2"]
    return [*flags, "--max_source_length=16", "--max_target_length=8"]


def _audio(folder, write, column, feature):
    """As Parquet files. The scripts open the clips themselves."""
    (folder / "data").mkdir()
    for split, count in SPLITS.items():
        paths, values = zip(*write(folder / split, count), strict=True)
        table = datasets.Dataset.from_dict({"audio": list(map(str, paths)), column: values})
        table = table.cast_column("audio", datasets.Audio(decode=False)).cast_column(column, feature)
        table.to_parquet(folder / "data" / f"{split}.parquet")
    support.write_model(folder / "model")
    return ["--dataset_name", folder / "data", "--train_split_name=train", "--eval_split_name=validation"]


def audio_classification(folder):
    def write(path, count):
        clips = sorted(support.write_sounds(path, count // 3, count).glob("*/*.wav"))
        return [(clip, list(support.PITCHES).index(clip.parent.name)) for clip in clips]

    flags = _audio(folder, write, "label", datasets.ClassLabel(names=list(support.PITCHES)))
    return [*flags, "--max_length_seconds=0.4", "--remove_unused_columns=False"]


def ctc(folder):
    def write(path, count):
        lines = (support.write_speech(path, count, count) / "metadata.csv").read_text("utf-8").splitlines()
        return [(path / name, text) for name, text in (line.split(",") for line in lines[1:])]

    return [*_audio(folder, write, "text", datasets.Value("string")), "--max_duration_in_seconds=1"]


def image_classification(folder):
    pictures.write_classifier(folder / "model", pictures.make_classifier("vit"))
    flags = ["--remove_unused_columns=False", "--ignore_mismatched_sizes"]
    for split, count in SPLITS.items():
        pictures.write_images(folder / split, count // 3, count)
        flags += [f"--{split}_dir", folder / split]
    return flags


JOBS = [
    Job("text-classification/run_glue.py", glue, "AutoModelForSequenceClassification", "accuracy"),
    Job("question-answering/run_qa.py", qa, "AutoModelForQuestionAnswering", "squad"),
    Job("language-modeling/run_clm.py", clm, "AutoModelForCausalLM", "accuracy"),
    Job("language-modeling/run_mlm.py", mlm, "AutoModelForMaskedLM", "accuracy"),
    Job("language-modeling/run_lora_clm.py", lora_clm, "AutoModelForCausalLM", "accuracy"),
    Job("summarization/run_summarization.py", summarization, "AutoModelForSeq2SeqLM", "rouge"),
    Job(
        "audio-classification/run_audio_classification.py",
        audio_classification,
        "AutoModelForAudioClassification",
        "accuracy",
    ),
    Job("speech-recognition/run_speech_recognition_ctc.py", ctc, "AutoModelForCTC", "wer"),
    Job(
        "image-classification/run_image_classification.py",
        image_classification,
        "AutoModelForImageClassification",
        "accuracy",
    ),
]
