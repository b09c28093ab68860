"""The `predict` command."""

import json

from gaudi_core.data.scanning import scan_files
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.models import load_model
from gaudi_vision.arguments import PredictArguments
from gaudi_vision.data.images import announce_12_bits, scan
from gaudi_vision.models.loading import CLASSIFIER, load_classifier_config, load_framing
from gaudi_vision.models.task import ImageClassification


def predict(args: PredictArguments, runtime: Runtime) -> None:
    config, framing = load_classifier_config(args), load_framing(args)
    pictures, batch_size = scan_files(scan, args.files), args.per_device_eval_batch_size
    announce_12_bits(pictures)
    task = ImageClassification(load_model(args, config, CLASSIFIER, trains=False), framing, runtime)
    for file, result in zip(
        args.files, task.predict(task.examples(pictures, batch_size), batch_size, runtime), strict=True
    ):
        print(json.dumps({"file": file, **result}), flush=True)
