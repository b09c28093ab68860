"""Whisper as the trainer sees it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import WhisperForConditionalGeneration

from gaudi_audio.arguments import AsrArguments
from gaudi_audio.data.scoring import (
    BUILT_IN,
    LoadedMetric,
    Transcript,
    error_rates,
    score_transcripts,
    write_predictions,
)
from gaudi_audio.data.whisper_batches import StateCache, Transcripts, WhisperAudio
from gaudi_audio.data.whisper_text import Speller
from gaudi_audio.models.flops import whisper_flops
from gaudi_audio.models.usage import audio_usage
from gaudi_audio.models.whisper import Decoder, Encoder
from gaudi_audio.models.whisper_decoding import Search
from gaudi_core.common.console import notice
from gaudi_core.kernels.attention import Attention, choose_attention
from gaudi_core.kernels.grids import Grids
from gaudi_core.kernels.loss import Head, rows_per_chunk, summed_scores
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.output import SCRATCH_NAME
from gaudi_core.training.strategies.choice import choose_strategy
from gaudi_core.training.task import Batch, Task


class StaticWhisper(nn.Module):
    """Encodes, scores, begins a search or takes its next step, by what the inputs hold.

    All are passes of one module, since that is what gets compiled and what sharded weights are gathered for.
    """

    search: Search

    def __init__(
        self, model: Any, extractor: Any, attention: Attention, dtype: torch.dtype, recompute: bool = False
    ) -> None:
        super().__init__()
        self.model = model
        self.encoder = Encoder(model.model.encoder, extractor, attention, dtype, recompute)
        self.decoder = Decoder(model.model.decoder, attention, dtype, recompute)
        self.head = Head(model.proj_out)
        self.trains_encoder = any(weight.requires_grad for weight in self.encoder.parameters())

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        if "position" in inputs:
            return {"tokens": self.search.step(inputs, self.decoder, self.head)}
        with nullcontext() if self.trains_encoder else torch.no_grad():
            states = (inputs if "states" in inputs else self.encoder(inputs))["states"]
        if "first_tokens" in inputs:
            self.search.begin(inputs["first_tokens"], states)
        if "ids" not in inputs:
            return {"states": states}
        rows = rows_per_chunk(self.model.config.vocab_size, states.device)
        return summed_scores(self.head, self.read(inputs, states), inputs["targets"], inputs["is_scored"], rows)

    def read(self, inputs: Mapping[str, Any], states: Tensor) -> Tensor:
        """The decoder's last hidden state for each packed token."""
        hidden: Tensor = self.decoder(
            inputs["ids"], inputs["positions"], states, Grids.of(inputs), inputs.get("decoder_gates")
        )
        return hidden


class Whisper(Task):
    """Unless it `decodes`, an evaluation gives the loss alone."""

    train_data: Transcripts | None = None
    eval_data: Transcripts | None = None

    def __init__(
        self,
        model: WhisperForConditionalGeneration,
        extractor: Any,
        speller: Speller,
        runtime: Runtime,
        recompute: bool = False,
        decodes: bool = True,
        other_metrics: Sequence[LoadedMetric] = (),
    ) -> None:
        self.model, self.audio, self.speller = model, WhisperAudio(model.config, extractor), speller
        self._extractor, self._runtime, self._decodes, self._other_metrics = extractor, runtime, decodes, other_metrics
        self.module = self._static = StaticWhisper(
            model, extractor, choose_attention(runtime), runtime.dtype, recompute
        )
        self.blocks = [*self._static.encoder.blocks, *self._static.decoder.blocks]
        self._shards_weights = choose_strategy(runtime).shards_weights
        runtime.record.kernels["forward"] = "static Whisper"
        if decodes:
            self._static.search = Search(speller.prompt, model.config.vocab_size)
            names = [*BUILT_IN, *(f"normalized_{name}" for name in BUILT_IN)]
            self.metric_names = names + [name for metric in other_metrics for name in metric.names]

    def sharded_blocks(self) -> Sequence[nn.Module]:
        """A frozen encoder stays whole, so that each rank can run it alone."""
        return self.blocks if self._static.trains_encoder else list(self._static.decoder.blocks)

    def preview(self, data: Transcripts) -> Sequence[tuple[str, str]]:
        first = data.utterances[0]
        return [
            ("Example", f"{first.clip.row.file}: {first.clip.samples / self.audio.reader.rate:.3g} s"),
            ("Its labels", self.speller.tokenizer.decode(first.target, clean_up_tokenization_spaces=False)),
        ]

    def prepare(self, epochs: float, evaluations: int) -> None:
        self._cache_states(epochs, evaluations)
        assert self.train_data is not None
        visits = epochs if self.train_data.cache else 1
        flops = whisper_flops(self.model, float(self.train_data.lengths.mean()), visits)
        self.flops_per_token, self.flops_per_term, self.flops_per_score = flops

    def _cache_states(self, epochs: float, evaluations: int) -> None:
        args, runtime, config = self._runtime.args, self._runtime, self.model.config
        assert isinstance(args, AsrArguments)
        if self._static.trains_encoder or not args.encoder_cache:
            return
        varies = ("apply_spec_augment", "dropout", "attention_dropout", "activation_dropout", "encoder_layerdrop")
        if (causes := [name for name in varies if getattr(config, name)]) and epochs > 1:
            notice(f"With {causes[0]}, the frozen encoder's output differs in each epoch, so it is not cached.")
        visits = ((self.train_data, 0 if causes else epochs), (self.eval_data, evaluations + args.do_eval))
        if not (revisited := [data for data, count in visits if data and count > 1]):
            return
        clips = [each.clip for data in revisited for each in data.utterances]
        cache = StateCache(clips, self.audio, args.per_device_train_batch_size, runtime)
        folder = Path(args.output_dir, SCRATCH_NAME, "features")
        options = args.max_encoder_cache_gb, args.dataloader_num_workers, args.disable_tqdm
        if cache.open(folder, self._static.encoder, *options, through=None if self._shards_weights else self._static):
            runtime.record.kernels["encoder"] = "cached"
            for data in revisited:
                data.cache = cache

    def infer(self, batch: Batch, forward: Callable[[Batch], dict[str, Tensor]]) -> dict[str, Tensor]:
        if not self._decodes:
            return forward(batch)
        search, examples = self._static.search, len(batch.inputs["states" if "states" in batch.inputs else "signals"])
        search.reserve(examples, self._static.decoder)
        self._runtime.mark_step()
        first = {"first_tokens": search.first_tokens(len(batch.rows), examples)}
        outputs = forward(replace(batch, inputs=batch.inputs | first))
        scores = {"loss": outputs["loss"]} if "loss" in outputs else {}
        return scores | {"tokens": search.run(forward, self._runtime, self._shards_weights)}

    def statistics(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        if not self._decodes:
            return {}
        assert self.eval_data is not None
        speller, plain, normalized, cut_off = self.speller, [], [], 0
        for row, ids in zip(batch.rows, outputs["tokens"].tolist(), strict=False):
            utterance = self.eval_data.utterances[row]
            file, texts = utterance.clip.row.file, (speller.decode(utterance.target), speller.decode(ids))
            plain.append(Transcript.score(file, *texts))
            normalized.append(Transcript.score(file, *map(speller.normalize, texts)))
            cut_off += speller.is_cut_off(ids)
        return {"transcripts": plain, "normalized": normalized, "cut_off": cut_off}

    def metrics(self, totals: Mapping[str, Any]) -> dict[str, float]:
        if not self._decodes:
            return {}
        if totals["cut_off"]:
            notice(f"{totals['cut_off']} transcripts were cut off at the token limit (--generation_max_length).")
        normalized = {f"normalized_{name}": value for name, value in error_rates(totals["normalized"]).items()}
        return score_transcripts(totals["transcripts"], self._other_metrics) | normalized

    def settings(self) -> dict[str, Any]:
        return {f"--{name}": getattr(self.model.generation_config, name, None) for name in ("language", "task")}

    def save_evaluation(self, folder: Path, totals: Mapping[str, Any]) -> None:
        if self._decodes:
            write_predictions(folder, totals["transcripts"])

    def usage(self) -> str:
        return audio_usage(self.model)

    def save(self, folder: Path) -> None:
        super().save(folder)
        self._extractor.save_pretrained(folder)
        self.speller.save(folder)
