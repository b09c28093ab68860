"""The `predict` command."""

import json

from gaudi_audio.arguments import PredictArguments
from gaudi_audio.classification.predict import predict_labels
from gaudi_audio.loading import CLASSIFIER, RECOGNIZER, has_ctc_head
from gaudi_audio.recognition.predict import transcribe
from gaudi_core.models import load_config
from gaudi_core.runtime.base import Runtime


def predict(args: PredictArguments, runtime: Runtime) -> None:
    config = load_config(args, CLASSIFIER, RECOGNIZER)
    results = (transcribe if has_ctc_head(config) else predict_labels)(args, config, runtime)
    for file, result in zip(args.files, results, strict=True):
        print(json.dumps({"file": file, **result}), flush=True)
