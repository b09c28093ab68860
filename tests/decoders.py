"""Tiny decoders of many families, each with what sets it apart turned up far enough to matter."""

import transformers

from tests.llamas import BOS, EOS, VOCABULARY, make_llama

_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 5}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 3.0], "long_factor": [2.0, 9.0]}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "qwen2": _WINDOWS | {"use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
    "phi3": {
        "pad_token_id": None,
        "original_max_position_embeddings": 256,
        "rope_parameters": _LONGROPE | {"rope_theta": 100.0, "partial_rotary_factor": 0.5},
    },
    "granite": {
        "logits_scaling": 2.5,
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
    },
    "olmo2": {},
    "gpt2": dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0) | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _EXPERTS | {"num_experts": 6, "head_dim": 16},
    "cohere": {"logit_scale": 0.4},
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    "deepseek_v3": _EXPERTS
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
    | {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6},
}
LEAKY = {
    "mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "use_mamba_kernels": False},
}


def make_decoder(family, **changes):
    def configure(**settings):
        if family != "gemma3":
            return transformers.AutoConfig.for_model(family, **settings)
        tokens = {f"{name}_token_index": VOCABULARY - 1 - at for at, name in enumerate(["image", "boi", "eoi"])}
        tower = _TOWER | {"image_size": 8, "patch_size": 4}
        tokens |= {"bos_token_id": BOS, "eos_token_id": EOS, "mm_tokens_per_image": 4}
        return transformers.Gemma3Config(text_config=settings, vision_config=tower, initializer_range=0.2, **tokens)

    return make_llama(configure, **(FAMILIES | LEAKY).get(family, {}) | changes)
