"""Loading a Whisper with its preprocessor and prompt, and checking our forward pass against its own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from gaudi_audio.data.clips import Clip
from gaudi_audio.data.utterances import Utterance
from gaudi_audio.data.whisper_batches import Transcripts, WhisperAudio
from gaudi_audio.data.whisper_text import Prompt, Speller, complete, is_multilingual, set_language
from gaudi_audio.models.loading import load_extractor
from gaudi_audio.models.selfcheck import clips_of
from gaudi_audio.models.whisper_task import StaticWhisper
from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import ModelArguments
from gaudi_core.kernels.attention import plain_attention
from gaudi_core.runtime.selfcheck import find_mismatch, miniature, with_gradient
from gaudi_core.storage.adapters import adapt_like
from gaudi_core.storage.models import ModelKind, load_model
from gaudi_core.storage.pretrained import load_pretrained, quiet_transformers

WHISPER = ModelKind(
    auto_class=transformers.AutoModelForSpeechSeq2Seq,
    configs=(transformers.WhisperConfig,),
    head=(),
    noun="Whisper speech recogniser",
    example="a Whisper checkpoint, such as openai/whisper-small",
    if_untrained="Give a whole Whisper checkpoint.",
)
NARROW: dict[str, Any] = {
    **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in (("layers", 2), ("ffn_dim", 24))},
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0),
    "d_model": 16,
    "vocab_size": 12,
    "max_source_positions": 12,
    "max_target_positions": 16,
    "init_std": 0.2,  # large enough for every layer to matter
}
_CLIPS_TO_DETECT = 8


def is_whisper(config: Any) -> bool:
    """A Whisper encoder with a classifier's head is none."""
    return WHISPER.covers(config) and not any("Classification" in name for name in config.architectures or ())


@dataclass
class Loaded:
    model: Any
    extractor: Any
    tokenizer: Any

    def speller(self, most_new: int | None = None, lowers: bool = False) -> Speller:
        generation = self.model.generation_config
        return Speller(self.tokenizer, Prompt.of(generation, self.model.config, most_new), generation, lowers)

    def detect_language(self, clips: Sequence[Clip], audio: WhisperAudio, can_listen: bool = True) -> None:
        """Where neither a flag nor the checkpoint names one. Training needs it in each row's prompt."""
        generation = self.model.generation_config
        if not is_multilingual(generation) or generation.language:
            return
        if not can_listen:
            generation.language = "en"
            notice("No --language is given, so the run will detect one. The dry run shows English.")
            return
        reader, tokens, votes = audio.reader, {id_: name for name, id_ in generation.lang_to_id.items()}, Counter[str]()
        for clip in sorted(clips, key=lambda clip: (-clip.samples, clip.digest))[:_CLIPS_TO_DETECT]:
            features = _stock_features(self.extractor, [reader.read(clip)], reader.max_samples)
            with quiet_transformers():
                found = self.model.eval().detect_language(features, num_segment_frames=features.shape[-1])
            votes[tokens[int(found)].strip("<|>")] += 1
        generation.language, count = votes.most_common(1)[0]
        notice(
            f"No --language is given, so all rows are taken to be {generation.language!r}, "
            f"which the model hears in {count} of the {votes.total()} longest clips."
        )


def load_whisper(
    args: Any, config: Any, trains: bool, extractor_name: str | None = None, tokenizer_name: str | None = None
) -> Loaded:
    """`args` have a `language` and a `task`."""
    assert isinstance(args, ModelArguments)
    name = args.model_name_or_path
    extractor = load_extractor(args, extractor_name)
    if getattr(extractor, "feature_size", None) != config.num_mel_bins:
        raise UserError(f"{extractor_name or name} has no preprocessor that makes {config.num_mel_bins} mel bins.")
    tokenizer = load_pretrained(transformers.AutoTokenizer, "vocabulary", tokenizer_name or name, args)
    if tokenizer.eos_token_id != config.eos_token_id:
        raise UserError(f"The vocabulary of {tokenizer_name or name} is missing, or is not that of this Whisper.")
    model = load_model(args, config, WHISPER, trains=trains)
    complete(model.generation_config, model.config, tokenizer)
    set_language(model.generation_config, vars(args)["language"], vars(args)["task"])
    model.model.encoder.embed_positions.requires_grad_(False)  # sinusoids, which loading makes trainable
    return Loaded(model, extractor, tokenizer)


def _stock_features(extractor: Any, waveforms: Sequence[Any], samples: int) -> Tensor:
    options = {"sampling_rate": extractor.sampling_rate, "max_length": samples, "return_tensors": "pt"}
    features: Tensor = extractor(waveforms, **options)["input_features"]
    return features


def check_static_whisper(model: Any, extractor: Any) -> None:
    """On a small random copy, from the waveform to the gradients. No other pass could take this one's place."""
    with miniature(model.config, NARROW) as config:
        small = adapt_like(transformers.WhisperForConditionalGeneration(config), model).eval()
        audio = WhisperAudio(config, extractor)
        # One short row and one long, as each of the two stacks takes another way for them.
        rows = [
            (torch.randn(audio.reader.max_samples // part), torch.randint(1, 12, (tokens,)))
            for part, tokens in ((4, 4), (1, 12))
        ]
    static = StaticWhisper(small, extractor, plain_attention, torch.float32).eval()
    clips = clips_of([waveform.numpy() for waveform, _ in rows], audio.reader.rate)
    data = Transcripts([Utterance(clip, ids.tolist()) for clip, (_, ids) in zip(clips, rows, strict=True)], audio)

    def ours(row: int) -> Tensor:
        inputs = data.collate([row], tuple(size + 1 for size in data.needs([row])), None).inputs
        logits: Tensor = static.head(static.read(inputs, static.encoder(inputs)["states"]))
        return logits[: data.lengths[row]]

    def stock(waveform: Tensor, ids: Tensor) -> Tensor:
        features = _stock_features(extractor, [waveform.numpy()], audio.reader.max_samples)
        logits: Tensor = small(features, decoder_input_ids=ids[None, :-1], use_cache=False).logits[0]
        return logits

    if mismatch := find_mismatch(
        lambda: with_gradient(small, torch.cat([ours(0), ours(1)])),
        lambda: with_gradient(small, torch.cat([stock(*row) for row in rows])),
    ):
        raise UserError(
            f"Our forward pass is not that of this Whisper: {mismatch}. Check that its preprocessor has no dither and "
            f"pads with 0. If so, report it with the version of transformers, {transformers.__version__}."
        )
