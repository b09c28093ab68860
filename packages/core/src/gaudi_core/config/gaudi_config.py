"""`GaudiConfig`: the content of `gaudi_config.json`."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line, suggestion
from gaudi_core.common.files import read_json_object, write_json
from gaudi_core.config.autocast_ops import DEFAULT_BF16_OPS, DEFAULT_FP32_OPS, merge_into_defaults, without

CONFIG_NAME = "gaudi_config.json"

_FUSED = {"use_fused_adam": True, "use_fused_clip_norm": True}
_PRESETS = {
    "Habana/wav2vec2": {**_FUSED, "use_torch_autocast": True},
    "Habana/whisper": {**_FUSED, "use_torch_autocast": True},
    "Habana/vit": {**_FUSED, "use_torch_autocast": True},
    "Habana/swin": {**_FUSED, "use_torch_autocast": True},
    "Habana/llama": _FUSED,
}
_LEGACY_KEYS = (
    "use_habana_mixed_precision",
    "hmp_bf16_ops",
    "hmp_fp32_ops",
    "hmp_opt_level",
    "hmp_is_verbose",
    "log_device_mem_alloc",
    "disable_autocast",
)


@dataclass(kw_only=True, slots=True)
class GaudiConfig:
    """How a run uses the Gaudi. Building one changes nothing in the process."""

    use_fused_adam: bool = False
    use_fused_clip_norm: bool = False
    use_torch_autocast: bool = False
    autocast_bf16_ops: list[str] | None = None
    autocast_fp32_ops: list[str] | None = None
    use_dynamic_shapes: bool = False

    def __post_init__(self) -> None:
        for name, value in self.to_dict().items():
            _check_value(name, value)

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str] | None,
        *,
        cache_dir: str | None = None,
        revision: str | None = None,
        token: str | None = None,
    ) -> "GaudiConfig":
        """Read a file, a folder that holds `gaudi_config.json`, a built-in preset or a Hub repository.

        None, which a script passes on when `--gaudi_config_name` is left out, gives the commands' default.
        """
        if name_or_path is None:
            return cls._from_dict(_FUSED, "default")
        name, path = os.fspath(name_or_path), Path(name_or_path)
        if path.is_dir():
            path /= CONFIG_NAME
        elif not path.exists():
            if name in _PRESETS:
                return cls._from_dict(_PRESETS[name], name)
            path = _download(name, cache_dir, revision, token)
        return cls._from_dict(read_json_object(path), name)

    @classmethod
    def _from_dict(cls, content: Mapping[str, Any], source: str) -> "GaudiConfig":
        current = [field.name for field in fields(cls)]
        try:
            for key in content:
                if key not in current and key not in _LEGACY_KEYS and not key.endswith("_version"):
                    hint = suggestion(key, [*current, *_LEGACY_KEYS]) or f" The keys are {', '.join(current)}."
                    raise UserError(f"unknown key {key!r}.{hint}")
            config = cls(**{key: content[key] for key in current if key in content})
            if any(key in content for key in _LEGACY_KEYS):
                config._migrate(content, source)
        except UserError as error:
            raise UserError(f"Gaudi config {source}: {error}") from None
        return config

    def _migrate(self, legacy: Mapping[str, Any], source: str) -> None:
        """Carry Habana Mixed Precision (HMP) settings over to autocast."""
        for key in ("use_habana_mixed_precision", "hmp_bf16_ops", "hmp_fp32_ops"):
            if key in legacy:
                _check_value(key, legacy[key])
        changes = []
        if legacy.get("use_habana_mixed_precision"):
            self.use_torch_autocast = True
            changes.append("mixed precision now runs as bf16 autocast")
        old_lists = legacy.get("hmp_bf16_ops") or [], legacy.get("hmp_fp32_ops") or []
        if any(old_lists) and legacy.get("use_habana_mixed_precision", True) and not self.has_op_lists:
            # HMP's lists lack ops such as conv1d, so they extend the default lists and do not replace them.
            self.autocast_bf16_ops, self.autocast_fp32_ops = merge_into_defaults(*old_lists)
            changes.append("its op lists are merged into Gaudi's default lists, fp32 entries winning")
        outcome = ", and ".join(changes) or "they are ignored"
        notice(f"Gaudi config {source} has keys from the HMP era: {outcome}.")

    @property
    def has_op_lists(self) -> bool:
        """Whether either default autocast list is replaced."""
        return self.autocast_bf16_ops is not None or self.autocast_fp32_ops is not None

    def op_lists(self) -> tuple[list[str], list[str]]:
        """The bf16 and fp32 lists as the bridge gets them. A list that is not set is Gaudi's default."""
        bf16 = DEFAULT_BF16_OPS if self.autocast_bf16_ops is None else self.autocast_bf16_ops
        fp32 = DEFAULT_FP32_OPS if self.autocast_fp32_ops is None else self.autocast_fp32_ops
        # The bridge looks at the bf16 list first, so an op moved to fp32 has to leave it.
        return without(bf16, self.autocast_fp32_ops or []), list(fp32)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write `gaudi_config.json`, with the current keys only."""
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        write_json(Path(save_directory, CONFIG_NAME), self.to_dict())

    def write_bf16_fp32_ops_to_text_files(
        self, bf16_path: str | os.PathLike[str], fp32_path: str | os.PathLike[str]
    ) -> None:
        """Write both autocast lists in the bridge's format: one op a line."""
        for path, ops in zip((bf16_path, fp32_path), self.op_lists(), strict=True):
            Path(path).write_text("".join(f"{op}\n" for op in ops), encoding="utf-8", newline="\n")


def _check_value(key: str, value: object) -> None:
    if not key.endswith("_ops"):
        if not isinstance(value, bool):
            raise UserError(f"{key} must be true or false, got {value!r}.")
    elif value is not None and not (
        isinstance(value, list | tuple) and all(isinstance(op, str) and op.split() == [op] for op in value)
    ):
        raise UserError(f'{key} must be a list of op names without spaces, such as ["mm", "linear"], got {value!r}.')


def _download(name: str, cache_dir: str | None, revision: str | None, token: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    cure = f"Give a {CONFIG_NAME}, its folder, a Hub id or a preset: {', '.join(_PRESETS)}.{suggestion(name, _PRESETS)}"
    if name.endswith(".json"):
        raise UserError(f"Gaudi config {name} does not exist. {cure}")
    try:
        return Path(hf_hub_download(name, CONFIG_NAME, cache_dir=cache_dir, revision=revision, token=token))
    except (OSError, ValueError) as error:
        raise UserError(f"Gaudi config {name} is not on this disk or the Hub ({first_line(error)}). {cure}") from error
