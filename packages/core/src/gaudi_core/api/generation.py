"""transformers' `generate`, with few shapes on the device.

Its search grows a tensor with each token, and a Gaudi would compile for each length. So the search runs on the host,
with every option that it has, and the device runs the model alone, on a cache of one size.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from gaudi_core.api.inputs import unwrapped
from gaudi_core.api.wrapping import around, set_on
from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.runtime.base import Runtime

# Keywords that optimum-habana added to `generate`.
_IDLE = ("lazy_mode", "hpu_graphs", "ignore_eos", "static_shapes", "bucket_size", "bucket_internal", "reuse_cache")


class Generator:
    """For one model, which is on the device."""

    def __init__(self, model: Any, runtime: Runtime) -> None:
        self.model, self._base, self._runtime = model, unwrapped(model), runtime
        if not hasattr(model, "generate"):
            raise UserError(f"predict_with_generate needs a model that generates, and {type(model).__name__} does not.")
        record = runtime.record
        self._is_sharded = record.fsdp is not None or bool(
            record.zero and record.zero.get("zero_optimization.stage") == 3
        )
        self._later_token = _call if record.zero else runtime.as_one_launch(_call)
        self._has_cache = False
        self._announced: list[str] = []

    def generate(self, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> Tensor:
        """From a batch as the model trains on it."""
        if idle := [name for name in _IDLE if name in options and name not in self._announced]:
            self._announced += idle
            notice(f"No effect on generate: {', '.join(idle)}. The trainer's arguments choose the mode and the shapes.")
        options = {"synced_gpus": self._is_sharded} | {name: options[name] for name in options if name not in _IDLE}
        prompt = self._prompt(inputs)
        if self._runtime.device.type == "hpu":
            if (obstacle := self._obstacle(options)) is None:
                self._runtime.record.kernels["generation"] = "static cache, search on the host"
                return self._search_on_host(prompt, options)
            self._runtime.record.fall_back("static shapes in generate", "new graphs for each length", obstacle)
        with _uncompiled():
            return _sequences(self.model.generate(**prompt, **options))

    def _prompt(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        prompt = {name: each for name, each in inputs.items() if name != "labels"}
        answer = inputs.get("decoder_input_ids")
        if "labels" in inputs and answer is not None and answer.shape == inputs["labels"].shape:
            del prompt["decoder_input_ids"]  # the collator made it from the labels
            prompt.pop("decoder_attention_mask", None)
        if not self._base.config.is_encoder_decoder and (mask := prompt.get("attention_mask")) is not None:
            # A decoder goes on from the last column, so those added for a planned shape must go.
            width = int(mask.cpu().any(0).nonzero().max()) + 1
            prompt |= {
                name: each[:, :width] for name, each in prompt.items() if getattr(each, "shape", 0) == mask.shape
            }
        return prompt

    def _obstacle(self, options: Mapping[str, Any]) -> str | None:
        base = self._base
        config = options.get("generation_config") or base.generation_config
        cache = options.get("cache_implementation", config.cache_implementation)
        learns_prompts = getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)
        obstacles = {
            "the weights are sharded": options["synced_gpus"],
            "the model has no encoder": not base.config.is_encoder_decoder,
            "the model has a generate of its own": type(base).generate is not transformers.GenerationMixin.generate
            or learns_prompts,
            "the model takes no static cache": not base._can_compile_fullgraph,
            "another cache, or none, is asked for": cache not in (None, "static") or options.get("use_cache") is False,
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)

    def _search_on_host(self, prompt: Mapping[str, Any], options: Mapping[str, Any]) -> Tensor:
        on_host = {name: each.cpu() if isinstance(each, Tensor) else each for name, each in prompt.items()}
        static = {"cache_implementation": "static", "use_cache": True, "disable_compile": True}
        self._has_cache = False
        with (
            around(self._base, self._decode),
            around(self._base.get_encoder(), self._encode),
            # The model then builds its mask itself, on the device.
            set_on(self._base, "create_masks_for_generate", lambda attention_mask, **_: attention_mask),
            set_on(self._base, "_reorder_cache", self._follow_beams),
        ):
            return _sequences(self.model.generate(**on_host, **static | dict(options)))

    def _encode(self, forward: Callable[..., Any], **inputs: Any) -> Any:
        with _uncompiled():
            return forward(**self._sent(inputs))

    def _decode(self, forward: Callable[..., Any], **inputs: Any) -> Any:
        cache: Any = next(each for each in inputs.values() if isinstance(each, transformers.EncoderDecoderCache))
        if inputs.get("decoder_attention_mask") is None:  # some models would make one as long as the text so far
            slots = cache.self_attention_cache.layers[0].max_cache_len
            inputs["decoder_attention_mask"] = torch.ones(len(inputs["decoder_input_ids"]), slots, dtype=torch.bool)
        if self._has_cache:
            outputs = self._later_token(forward, self._sent(inputs))
        else:  # the first token makes the cache
            outputs, self._has_cache = self._encode(forward, **inputs), True
        self._runtime.mark_step()
        outputs["logits"] = outputs["logits"].cpu()
        return outputs

    def _follow_beams(self, cache: Any, beams: Tensor) -> Any:
        """transformers would wait for each layer's length, and also copy the encoder's keys, which beams share."""
        beams = self._runtime.to_device(beams)
        for layer in cache.self_attention_cache.layers:
            layer.keys, layer.values = layer.keys.index_select(0, beams), layer.values.index_select(0, beams)
        return cache

    def _sent(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        on_host = {name: each for name, each in inputs.items() if isinstance(each, Tensor) and each.is_cpu}
        # A slice of the growing tensor has other strides each time.
        copies = {name: each.clone(memory_format=torch.contiguous_format) for name, each in on_host.items()}
        return {**inputs, **self._runtime.to_device(copies)}


def _call(forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    return forward(**inputs)


def _uncompiled() -> Any:
    """Blocks that were compiled for training would compile again for each layer's cache and each length."""
    return torch.compiler.set_stance("force_eager")


def _sequences(generated: Any) -> Tensor:
    return generated if isinstance(generated, Tensor) else generated["sequences"]
