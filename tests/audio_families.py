"""Tiny models of each audio family, with their preprocessors."""

import torch
import transformers as hf

from tests.support import FAMILIES, tiny_config

PRE_NORM = FAMILIES["layer-norm"]
# So few buckets that the tests' clips reach the logarithmic ones, and pass the last.
BUCKETS = {"num_buckets": 16, "max_bucket_distance": 20}
SEW = {"conv_kernel": (10, 3, 3, 3, 3, 2, 2), "conv_stride": (5, 2, 2, 2, 2, 2, 2)}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFORMER = {"conv_depthwise_kernel_size": 5, "max_source_positions": 300}
BERT = SIZES | CONFORMER | {"output_hidden_size": 32, "classifier_proj_size": 16}

STATIC = {
    "hubert": (hf.HubertConfig, {"feat_proj_layer_norm": False}),
    "hubert-large": (hf.HubertConfig, PRE_NORM),
    "wavlm": (hf.WavLMConfig, BUCKETS),
    "wavlm-large": (hf.WavLMConfig, PRE_NORM | BUCKETS),
    "data2vec": (hf.Data2VecAudioConfig, {"num_conv_pos_embeddings": 3, "conv_pos_kernel_size": 5}),
    "unispeech": (hf.UniSpeechConfig, PRE_NORM),
    "unispeech-sat": (hf.UniSpeechSatConfig, {}),
    "mms": (hf.Wav2Vec2Config, PRE_NORM | {"adapter_attn_dim": 4}),
}
STOCK = {
    "w2v-bert": (hf.Wav2Vec2BertConfig, BERT),
    "w2v-bert-adapter": (hf.Wav2Vec2BertConfig, BERT | {"add_adapter": True, "num_adapter_layers": 2}),
    "conformer": (hf.Wav2Vec2ConformerConfig, CONFORMER),
    "conformer-rotary": (hf.Wav2Vec2ConformerConfig, CONFORMER | {"position_embeddings_type": "rotary"}),
    "sew": (hf.SEWConfig, SEW),
    "sew-d": (hf.SEWDConfig, SEW | {"position_buckets": 8, "max_position_embeddings": 64}),
    "hubert-batch-norm": (hf.HubertConfig, {"conv_pos_batch_norm": True}),
    "wav2vec2-adapter": (hf.Wav2Vec2Config, {"add_adapter": True, "num_adapter_layers": 2, "output_hidden_size": 32}),
    "ast": (hf.ASTConfig, SIZES | {"max_length": 80, "num_mel_bins": 32}),
    "whisper": (
        hf.WhisperConfig,
        {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
        | {"decoder_layers": 1, "decoder_attention_heads": 2, "max_source_positions": 50, "classifier_proj_size": 16},
    ),
}
HEADS = {"classify": hf.AutoModelForAudioClassification, "asr": hf.AutoModelForCTC}


def commands(family):
    """transformers has no other head for it."""
    return ["classify"] if family in ("ast", "whisper") else ["asr"] if family.endswith("adapter") else list(HEADS)


def family_config(family, **changes):
    kind, own = (STATIC | STOCK)[family]
    is_sized = own.keys() & {"hidden_size", "d_model"}
    return kind(**own | changes) if is_sized else tiny_config(kind, **own | changes)


def family_extractor(family):
    if family == "ast":
        return hf.ASTFeatureExtractor(max_length=80, num_mel_bins=32)
    if family == "whisper":
        return hf.WhisperFeatureExtractor(chunk_length=1)
    return hf.SeamlessM4TFeatureExtractor() if family.startswith("w2v-bert") else hf.Wav2Vec2FeatureExtractor()


def family_model(family, command, **changes):
    torch.manual_seed(0)
    config = family_config(family, **{"num_labels": 3, "initializer_range": 0.1} | changes)
    config.vocab_size = config.vocab_size if family == "whisper" else 32
    model = HEADS[command].from_config(config).eval()
    with torch.no_grad():  # norms start at 1 and 0, which would hide a wrong use of them
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) if weight.squeeze().dim() == 1 else 0
    return model


def write_family(folder, family, **changes):
    """A checkpoint that was only pre-trained."""
    torch.manual_seed(0)
    hf.AutoModel.from_config(family_config(family, **changes)).save_pretrained(folder)
    family_extractor(family).save_pretrained(folder)
    return folder
