"""The model card."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gaudi_core.common.console import notice
from gaudi_core.common.files import write_text
from gaudi_core.config.arguments import ModelArguments, TrainingArguments
from gaudi_core.storage.output import ADAPTER_CONFIG_NAME, CARD_NAMES
from gaudi_core.storage.results import format_metric

_SIGNATURE = "<!-- A later run replaces this card, unless you edit it. "


def save_model_card(
    folder: Path,
    args: TrainingArguments,
    run: Mapping[str, Any],
    pipeline_tag: str | None,
    metrics: Mapping[str, float],
    usage: str = "",
    **given: Any,
) -> None:
    """`given` are fields of the card's header, and its `title`."""
    from huggingface_hub import ModelCardData

    source = args.model_name_or_path if isinstance(args, ModelArguments) else given.pop("base_model", None) or ""
    title = given.pop("title", None) or folder.resolve().name
    from_hub = bool(source) and not Path(source).exists()
    header = ModelCardData(
        library_name="peft" if (folder / ADAPTER_CONFIG_NAME).exists() else "transformers",
        pipeline_tag=pipeline_tag,
        base_model=source if from_hub else None,
        tags=list(dict.fromkeys([*given.pop("tags", ()), "generated_from_trainer"])),
        **given,
    )
    results = {name: format_metric(name, value) for name, value in sorted(metrics.items()) if "(GB)" not in name}
    settings = ("learning_rate", "lr_scheduler_type", "per_device_train_batch_size", "gradient_accumulation_steps")
    sections: dict[str, Mapping[str, object]] = {
        "Results": results,
        "Settings": {name: getattr(args, name) for name in (*settings, "seed")},
        "Versions": run["versions"],
    }
    what = f"`{source if from_hub else Path(source).name}`, fine-tuned" if source else "Trained"
    purpose = f" for {pipeline_tag.replace('-', ' ')}" if pipeline_tag else ""
    lines = [
        f"---\n{header.to_yaml()}\n---\n\n# {title}\n",
        f"{what}{purpose} on {run['device_name']} in {run['precision']}. `run.json` holds every argument.",
        *[f"\n{usage}"] * bool(usage),
    ]
    for heading, rows in sections.items():
        lines += [f"\n## {heading}\n\n| | |\n|---|---|", *(f"| {name} | {value} |" for name, value in rows.items())]
    _write_card(folder, "\n".join(lines) + "\n\n")


def _signed(card: str) -> str:
    return f"{card}{_SIGNATURE}{zlib.crc32(card.encode(errors='backslashreplace')):08x} -->\n"


def _write_card(folder: Path, card: str) -> None:
    """Over no file but a card of ours that nobody has edited."""

    def is_free(path: Path) -> bool:
        text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        return not path.exists() or text == _signed(text.rpartition(_SIGNATURE)[0])

    usual, other = (folder / name for name in CARD_NAMES)
    if is_free(usual):
        write_text(usual, _signed(card))
        if is_free(other):
            other.unlink(missing_ok=True)
    elif is_free(other):
        write_text(other, _signed(card))
        notice(f"{usual} may be your own, and stays as it is. The model card is {other.name}.")
    else:
        notice(f"{usual} and {other.name} may be your own, and stay as they are. No model card is written.")
