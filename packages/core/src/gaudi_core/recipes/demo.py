"""What the packages' `demo` commands share. Nothing here imports torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import DeviceArguments
from gaudi_core.config.flags import flag
from gaudi_core.storage.output import check_writable

__all__ = ["DemoArguments"]


@dataclass(kw_only=True)
class DemoArguments(DeviceArguments):
    """Demo."""

    output_dir: str = flag("demo-output", "where the data and the models go")

    def device_flags(self) -> dict[str, Any]:
        """Those that were given, to hand on to the commands that a demo runs."""
        return {entry.name: getattr(self, entry.name) for entry in self.changed_flags() if entry.name != "output_dir"}

    def training_flags(self) -> dict[str, Any]:
        """What every demo's training has in common."""
        return self.device_flags() | {
            "model_name_or_path": str(Path(self.output_dir, "untrained")),
            "output_dir": str(Path(self.output_dir, "trained")),
            "overwrite_output_dir": True,
            "do_train": True,
            "per_device_train_batch_size": 16,
            "warmup_ratio": 0.1,
            "eval_strategy": "epoch",
            "logging_strategy": "epoch",
            "save_strategy": "no",
        }

    def claim_folder(self, program: str) -> Path:
        """The output folder, made and marked as one that `program`'s demo may write over."""
        folder = Path(self.output_dir)
        marker = folder / f".{program}-demo"
        if folder.exists() and not marker.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} holds files that the demo did not write. Choose another --output_dir.")
        check_writable(folder)
        folder.mkdir(parents=True, exist_ok=True)
        marker.touch()
        return folder
