"""What the `merge` commands share."""

import shutil
from pathlib import Path
from typing import Any

from gaudi_core.common.console import say
from gaudi_core.common.errors import UserError
from gaudi_core.common.files import PARTIAL_PREFIX, replacing_files
from gaudi_core.storage.output import ADAPTER_CONFIG_NAME, check_writable
from gaudi_core.storage.portable import make_portable
from gaudi_core.storage.pretrained import quiet_transformers
from gaudi_core.storage.upload import PREPROCESSING_NAMES

__all__ = ["check_merge", "save_merged"]


def check_merge(folder: Path, output: Path) -> None:
    if not (folder / ADAPTER_CONFIG_NAME).is_file():
        raise UserError(f"{folder} has no {ADAPTER_CONFIG_NAME}. Give --model_name_or_path the output of a LoRA run.")
    check_writable(output)
    if any(not path.name.startswith(PARTIAL_PREFIX) for path in output.glob("*")):
        raise UserError(f"{output} is not empty. Choose another --output_dir.")


def save_merged(model: Any, folder: Path, output: Path) -> None:
    """With the preprocessor and tokenizer of the adapter's `folder`, as they are."""
    with replacing_files(output) as staging, quiet_transformers():
        model.save_pretrained(staging)
        make_portable(staging)
        for pattern in PREPROCESSING_NAMES.split():
            for path in folder.glob(pattern):
                shutil.copyfile(path, staging / path.name)
    say(f"The merged model is in {output}")
