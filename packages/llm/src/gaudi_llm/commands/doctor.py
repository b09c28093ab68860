"""This package's part of `gaudi-core doctor`."""

from transformers import AutoModelForCausalLM, LlamaConfig

from gaudi_core.kernels.attention import check_attention
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.memory import empty_model
from gaudi_core.training.stepcheck import check_steps
from gaudi_llm.commands.trial import FAMILIES, trial
from gaudi_llm.kernels.experts import check_experts
from gaudi_llm.kernels.fp8 import check_product
from gaudi_llm.kernels.pointwise import check_norm, check_rope
from gaudi_llm.models.selfcheck import check_packed_forward


def check_all(runtime: Runtime) -> dict[str, str | None]:
    kernels = check_attention(runtime, causal=True) | check_norm(runtime) | check_rope(runtime) | check_product(runtime)
    kernels |= check_experts(runtime)
    trials = [trial(family) for family in FAMILIES] + [trial(uses_adapter=False)]
    if runtime.device.type != "hpu" or "fp8_gemm_v2" in kernels:  # a first Gaudi has no fp8
        trials.append(trial(fp8=True))
    llama = empty_model(AutoModelForCausalLM, LlamaConfig(num_hidden_layers=2), trust_remote_code=False)
    return kernels | {"packed LlamaForCausalLM": check_packed_forward(llama)} | check_steps(runtime, *trials)
