"""The `merge` command."""

from pathlib import Path

from gaudi_audio.data.vocabulary import has_ctc_head
from gaudi_audio.models.loading import CLASSIFIER, RECOGNIZER
from gaudi_audio.models.whisper_loading import WHISPER, is_whisper
from gaudi_core.config.lora import MergeArguments
from gaudi_core.recipes.merge import check_merge, save_merged
from gaudi_core.storage.models import load_config, load_model


def merge(args: MergeArguments) -> None:
    """On the host, so it needs no card."""
    folder, output = Path(args.model_name_or_path), Path(args.output_dir)
    check_merge(folder, output)
    config = load_config(args, CLASSIFIER, RECOGNIZER, WHISPER)
    kind = WHISPER if is_whisper(config) else RECOGNIZER if has_ctc_head(config) else CLASSIFIER
    save_merged(load_model(args, config, kind, trains=False), folder, output)
