"""Whether a run may use the static forward pass, and with which kernels."""

from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor
from torch.nn import functional
from transformers import LlamaForCausalLM

from gaudi_core.kernels.attention import choose_attention
from gaudi_core.kernels.stock import prepare_stock
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept, find_mismatch, miniature, with_gradient
from gaudi_llm.arguments import KernelArguments
from gaudi_llm.data.batches import PackedExamples
from gaudi_llm.data.encoding import Example
from gaudi_llm.kernels.pointwise import choose_norm, choose_rope
from gaudi_llm.models.llama import Kernels, StaticLlama
from gaudi_llm.models.scoring import StaticScores

_NARROW = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 64,
    "initializer_range": 0.2,  # large enough for every layer to matter
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}


def build_static(
    stock: Any, positions: int, args: KernelArguments, runtime: Runtime, recompute: bool = False
) -> StaticLlama | None:
    """None, out loud, where the stock forward pass has to run."""
    mismatch = StaticLlama.obstacle(stock, positions) or check_static_forward(stock.config)
    if not accept(runtime, "a static forward pass", mismatch, fallback="the stock model"):
        runtime.record.kernels["forward"] = "stock"
        prepare_stock(stock, runtime)
        return None
    runtime.record.kernels["forward"] = "static Llama"
    attention, norm = choose_attention(runtime, causal=True), choose_norm(runtime)
    kernels = Kernels(attention, norm, choose_rope(runtime, args.use_fused_rope), runtime.dtype, runtime.linear_dtype())
    return StaticLlama(stock, kernels, positions, recompute)


def check_static_forward(config: Any) -> str | None:
    """How the loss, logits or gradients differ on a small random copy, on the CPU in fp32."""
    rows = [np.array(ids, np.int32) for ids in ([5, 9, 3, 60, 8, 21, 4], [5, 9, 30, 2], [11, 7, 7])]
    data = PackedExamples([Example(ids, np.arange(len(ids)) > 0) for ids in rows], 1, True, ragged=False)
    batch = data.collate(range(len(rows)), tuple(size + 2 for size in data.needs(range(len(rows)))), None)
    with miniature(config, _NARROW) as narrow:
        stock = LlamaForCausalLM(narrow)
        adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
        peft.inject_adapter_in_model(adapter, stock).eval()

    def static() -> dict[str, Tensor]:
        scores = StaticScores(StaticLlama(stock, Kernels(), int(data.lengths.max())), rows_per_chunk=4).eval()
        loss = scores(batch.inputs)["loss"]
        states = scores.llama.read_out(scores.hidden(batch.inputs), batch.inputs["scored_token"])
        return with_gradient(stock, stock.lm_head(states)[: batch.count], loss)

    def plain() -> dict[str, Tensor]:
        logits = torch.cat([stock(torch.from_numpy(ids).long()[None]).logits[0, :-1] for ids in rows])
        targets = torch.from_numpy(np.concatenate([ids[1:] for ids in rows])).long()
        return with_gradient(stock, logits, functional.cross_entropy(logits, targets, reduction="sum"))

    return find_mismatch(static, plain)
