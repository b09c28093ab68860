"""DeepSpeed's shards of a checkpoint. They are pickles, of which only tensors and plain values are ever read."""

import os
import pickle
import re
from enum import Enum
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from deepspeed.runtime.fp16 import loss_scaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address

from gaudi_core.common.errors import UserError
from gaudi_core.common.files import explaining_full_disk
from gaudi_core.runtime.failures import failing_together

# Unlike an argument, these also reach the calls that DeepSpeed makes, in each of its versions.
_WEIGHTS_ONLY = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
_SCALER_CLASSES = ("LossScaler", "DynamicLossScaler", "LossScaleConfig", "LossScaleProfile")


def _member(kind: Any, name: str) -> Enum:
    """Early releases of Python 3.11 pickle an enum's member as a call of `getattr`."""
    if not (isinstance(kind, type) and issubclass(kind, Enum)):
        raise pickle.UnpicklingError("GLOBAL getattr")
    return kind[name]


def _plain_values() -> list[Any]:
    """Records without behaviour, and the NumPy numbers that a script's scheduler may set."""
    scalers = [getattr(loss_scaler, name) for name in _SCALER_CLASSES if hasattr(loss_scaler, name)]
    scalar = np.float64().__reduce__()[0]
    numbers = [np.dtype, *(type(np.dtype(each)) for each in ("float32", "float64", "int64"))]
    named = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    return [ZeroStageEnum, fragment_address, *scalers, *numbers, *named, (_member, "builtins.getattr")]


def load_shards(engine: Any, folder: Path, name: str) -> None:
    try:
        with mock.patch.dict(os.environ, _WEIGHTS_ONLY), torch.serialization.safe_globals(_plain_values()):
            engine.load_checkpoint(str(folder), name, load_module_strict=False)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise UserError(
            f"{folder / name} holds {found[1] if found else 'more than tensors and plain values'}, which could run "
            "code as it is read. Resume from another checkpoint."
        ) from None


def save_shards(engine: Any, folder: Path, name: str) -> None:
    """A rank whose write fails goes on to DeepSpeed's barriers, where the others wait for it."""
    write, errors = engine.checkpoint_engine.save, list[Exception]()

    def write_or_note(*arguments: Any, **keywords: Any) -> None:
        try:
            write(*arguments, **keywords)
        except (OSError, RuntimeError) as error:
            errors.append(error)

    # It would add scripts that unpickle the shards, to make the whole model that the checkpoint already has.
    with (
        mock.patch.object(engine.checkpoint_engine, "save", write_or_note),
        mock.patch.object(engine, "_copy_recovery_script"),
    ):
        engine.save_checkpoint(str(folder), name, save_latest=False, exclude_frozen_parameters=True)
    with failing_together(Exception), explaining_full_disk(folder.parent):
        if errors:
            raise errors[0]
