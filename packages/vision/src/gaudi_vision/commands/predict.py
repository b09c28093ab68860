"""The `predict` command."""

import json

from gaudi_core.common.console import show
from gaudi_core.data.inputs import NO_TARGET, read_media_inputs
from gaudi_core.data.rows import Layout
from gaudi_core.data.scanning import scan_files
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.models import load_model
from gaudi_vision.arguments import PredictArguments
from gaudi_vision.data.decoding import EXTENSIONS
from gaudi_vision.data.images import announce_12_bits, scan
from gaudi_vision.data.splits import image_column
from gaudi_vision.models.loading import CLASSIFIER, load_classifier_config, load_framing
from gaudi_vision.models.task import ImageClassification


def predict(args: PredictArguments, runtime: Runtime) -> None:
    layout = Layout("image", EXTENSIONS, image_column(args.image_column_name), NO_TARGET)
    rows = read_media_inputs(args.files, layout, args.cache_dir, args.encoding)
    config, framing = load_classifier_config(args), load_framing(args)
    pictures, batch_size = scan_files(scan, rows, args.skip_bad_samples), args.per_device_eval_batch_size
    announce_12_bits(pictures)
    task = ImageClassification(load_model(args, config, CLASSIFIER, trains=False), framing, runtime)
    results = task.predict(task.examples(pictures, batch_size), batch_size, runtime, args.top_k)
    for picture, result in zip(pictures, results, strict=True):
        show(json.dumps({"file": picture.row.file, **result}))
