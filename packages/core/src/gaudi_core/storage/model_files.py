"""Which files make a saved model, and clearing those of an earlier one out of its way. Nothing here imports torch."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from gaudi_core.common.console import notice
from gaudi_core.common.errors import listing
from gaudi_core.common.files import replacing_files

_WHOLE = """model.safetensors model-*-of-*.safetensors model.safetensors.index.json config.json
pytorch_model.bin pytorch_model-*-of-*.bin pytorch_model.bin.index.json"""
_ADAPTER = "adapter_model.safetensors adapter_model.bin adapter_config.json other_weights.safetensors model_config.json"
_BESIDE = "generation_config.json prompt_form.json adapter.*.safetensors adapter.*.bin"
_TOKENIZER = """tokenizer.json tokenizer.model tokenizer_config.json special_tokens_map.json added_tokens.json
vocab.json vocab.txt merges.txt spiece.model spm.model sentencepiece.bpe.model tekken.json normalizer.json
chat_template.jinja chat_template.json additional_chat_templates"""
_PROCESSOR = "preprocessor_config.json processor_config.json video_preprocessor_config.json"


def _found(folder: Path, patterns: str) -> set[str]:
    return {path.name for pattern in patterns.split() for path in folder.glob(pattern)}


def superseded_folder(output: Path) -> Path:
    return Path(tempfile.mkdtemp(prefix="superseded-", dir=output))


@contextmanager
def replacing_model(folder: Path, by_script: bool = False, is_origin: bool = False) -> Iterator[Path]:
    """As `replacing_files`. An earlier model's other files would load with the new one, and so are moved aside.

    A script may save its tokenizer and processor itself, and may save into the model's own folder, `is_origin`.
    """
    with replacing_files(folder) as staging:
        yield staging
        written = {path.name for path in staging.iterdir()}
    stale = _of_earlier_model(folder, written, by_script, is_origin) - written
    if stale:
        aside = superseded_folder(folder)
        for name in stale:
            (folder / name).rename(aside / name)
        notice(f"An earlier model's {listing(sorted(stale))} would change how this one loads, so {aside} has it now.")


def _of_earlier_model(folder: Path, written: Collection[str], by_script: bool, is_origin: bool) -> set[str]:
    whole, tokenizer, processor = (_found(folder, each) for each in (_WHOLE, _TOKENIZER, _PROCESSOR))
    adapter, beside = _found(folder, _ADAPTER), _found(folder, _BESIDE)
    if not by_script:
        return whole | adapter | beside | tokenizer | processor
    if is_origin and whole.isdisjoint(written):  # the rest is the adapter's base model
        return adapter
    began = psutil.Process().create_time()
    older = {name for name in processor | beside | {"config.json"} & whole if (folder / name).stat().st_mtime < began}
    stale = whole - {"config.json"} | adapter | (older - processor if not is_origin else set())
    stale |= whole if not adapter.isdisjoint(written) else set()
    stale |= tokenizer if not tokenizer.isdisjoint(written) else set()
    return stale | (older & processor if not processor.isdisjoint(written) else set())
