"""Rows of text in files, and what the model sees of them."""

import csv
import gzip
import json

import pandas

from gaudi_llm.arguments import LoraArguments
from gaudi_llm.data.encoding import Encoder
from gaudi_llm.data.preparation import prepare, read_rows
from tests.llamas import make_tokenizer, write_rows


def prepared(tokenizer=None, **flags):
    flags = {name: str(value) if hasattr(value, "suffix") else value for name, value in flags.items()}
    args = LoraArguments(**{"model_name_or_path": "", "do_train": True, "train_on_inputs": False} | flags)
    encoder = Encoder(tokenizer or make_tokenizer(), None, args.train_on_inputs)
    return encoder, *prepare(read_rows(args), encoder, args)


def shown(**flags):
    encoder, splits, _ = prepared(**flags)
    return [encoder.show(example) for example in splits["train"]]


def write(path, rows):
    if path.suffix == ".parquet":
        pandas.DataFrame(rows).to_parquet(path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    else:
        write_rows(path, rows)
    return path
