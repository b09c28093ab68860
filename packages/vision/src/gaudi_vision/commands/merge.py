"""The `merge` command."""

from pathlib import Path

from gaudi_core.config.lora import MergeArguments
from gaudi_core.recipes.merge import check_merge, save_merged
from gaudi_core.storage.models import load_model
from gaudi_vision.models.loading import CLASSIFIER, load_classifier_config


def merge(args: MergeArguments) -> None:
    """On the host, so it needs no card."""
    folder, output = Path(args.model_name_or_path), Path(args.output_dir)
    check_merge(folder, output)
    save_merged(load_model(args, load_classifier_config(args), CLASSIFIER, trains=False), folder, output)
