"""A static forward pass over ViT and its relatives, which differ in their embeddings, their head and their names."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from gaudi_core.kernels.dropout import dropout, dropout_like
from gaudi_core.kernels.flops import score_flops, weight_flops
from gaudi_core.kernels.skipping import passing_over
from gaudi_vision.models.layers import Kernels, StaticClassifier, drop_path, drop_rate_of, patch_flops


def _find(owner: Any, *paths: str) -> Any:
    """A part has other names in other families, and in other releases of transformers. Some families lack it."""
    for path in paths:
        with suppress(AttributeError):
            return attrgetter(path)(owner)
    return None


class Block(nn.Module):
    drop_rate: Tensor | None

    def __init__(self, layer: Any, config: Any, kernels: Kernels, kept_tokens: int | None) -> None:
        """With `kept_tokens`, only so many tokens come out, and the others serve as keys and values alone."""
        super().__init__()
        self.norm_before = _find(layer, "layernorm_before", "norm1")
        self.query = _find(layer.attention, "q_proj", "attention.query")
        self.key = _find(layer.attention, "k_proj", "attention.key")
        self.value = _find(layer.attention, "v_proj", "attention.value")
        self.output = _find(layer.attention, "o_proj", "output.dense")
        self.norm_after = _find(layer, "layernorm_after", "norm2")
        self.mlp = layer.mlp
        self.attention_scale, self.mlp_scale = _find(layer, "layer_scale1"), _find(layer, "layer_scale2")
        self.attention_dropout = getattr(_find(layer, "dropout", "attention.output.dropout"), "p", 0.0)
        self.mlp_dropout = getattr(_find(layer, "dropout"), "p", 0.0)
        self.score_dropout = config.attention_probs_dropout_prob
        self.register_buffer("drop_rate", drop_rate_of(layer), persistent=False)
        self.heads = config.num_attention_heads
        self.kernels = kernels
        self.kept_tokens = kept_tokens

    def forward(self, hidden: Tensor) -> Tensor:
        kernels = self.kernels
        queries = normed = self.norm_before(hidden).to(kernels.linear_dtype)  # one cast for three projections
        if self.kept_tokens is not None:
            hidden, queries = hidden[:, : self.kept_tokens], normed[:, : self.kept_tokens]
        q, k, v = (
            # Autocast does not reach fused kernels, so their inputs are cast here.
            each.to(kernels.dtype).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for each in (self.query(queries), self.key(normed), self.value(normed))
        )
        mixed = kernels.attention(q, k, v, None, self.score_dropout if self.training else 0.0)
        attended = self.output(mixed.transpose(1, 2).flatten(2).to(kernels.linear_dtype))
        hidden = hidden + self._branch(attended, self.attention_dropout, self.attention_scale)
        return hidden + self._branch(self.mlp(self.norm_after(hidden)), self.mlp_dropout, self.mlp_scale)

    def _branch(self, update: Tensor, rate: float, scale: nn.Module | None) -> Tensor:
        update = dropout(update, rate if self.training else 0.0)
        return drop_path(update if scale is None else scale(update), self.drop_rate if self.training else None)


class StaticViT(StaticClassifier):
    stock_class: ClassVar[Any] = transformers.ViTForImageClassification
    name = "static ViT"
    fuses_attention = True
    read_tokens: ClassVar[int | None] = 1
    """How many of the first tokens the head reads. None is all."""

    def __init__(self, model: Any, size: tuple[int, int], kernels: Kernels, recompute: bool = False) -> None:
        super().__init__(model, size, kernels, recompute)
        layers = _find(model.base_model, "layers", "encoder.layer")
        blocks = [
            Block(layer, model.config, kernels, self.read_tokens if layer is layers[-1] else None) for layer in layers
        ]
        self.blocks = nn.ModuleList(blocks)
        self.embeddings, self.norm = model.base_model.embeddings, model.base_model.layernorm
        patch = self.embeddings.patch_embeddings.patch_size
        patches = (size[1] // patch[0]) * (size[0] // patch[1])
        tokens = patches + (self.read_tokens or 1)
        self.flops = patches * patch_flops(self.embeddings)
        for block in blocks:
            for_keys = weight_flops([*block.key.parameters(), *block.value.parameters()])
            for_queries = weight_flops(block.parameters()) - for_keys + tokens * score_flops(model.config.hidden_size)
            self.flops += tokens * for_keys + (block.kept_tokens or tokens) * for_queries

    @staticmethod
    def narrow_sizes(config: Any) -> dict[str, int | Sequence[int]]:
        return {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.read_out(self.run_blocks(self.embeddings(pixel_values)))

    def read_out(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.model.classifier(self.norm(hidden[:, 0]))
        return logits


class StaticDeiT(StaticViT):
    stock_class = transformers.DeiTForImageClassification
    name = "static DeiT"


class StaticDistilledDeiT(StaticViT):
    """Both heads learn from the labels, through the mean that the stock model predicts with."""

    stock_class = transformers.DeiTForImageClassificationWithTeacher
    name = "static distilled DeiT"
    read_tokens = 2

    def read_out(self, hidden: Tensor) -> Tensor:
        first, second = self.norm(hidden).unbind(1)
        logits: Tensor = (self.model.cls_classifier(first) + self.model.distillation_classifier(second)) / 2
        return logits


class ResampledEmbeddings(nn.Module):
    """DINOv2's, which fit their positions to the image in every pass.

    At one size that is a product with a fixed matrix. A Gaudi has no kernel for the antialiased interpolation.
    """

    resampling: Tensor | None

    def __init__(self, stock: Any, size: tuple[int, int]) -> None:
        super().__init__()
        self.stock = stock
        patch, probe = (
            stock.patch_embeddings.patch_size,
            copy.copy(getattr(stock, "original_module", stock)),
        )  # not PEFT's wrapper
        vars(probe)["position_embeddings"] = identity = torch.eye(stock.position_embeddings.shape[1])[None]
        tokens = torch.empty(0, 1 + (size[1] // patch[0]) * (size[0] // patch[1]), identity.shape[-1])
        matrix = probe.interpolate_pos_encoding(tokens, size[1], size[0])
        self.register_buffer("resampling", None if matrix is identity else matrix[0], persistent=False)
        self.has_registers = hasattr(stock, "register_tokens")
        self.has_mask_token = getattr(stock, "mask_token", None) is not None

    def forward(self, pixel_values: Tensor) -> Tensor:
        stock, positions = self.stock, self.stock.position_embeddings[0]
        if self.resampling is not None:
            with torch.autocast(positions.device.type, enabled=False):
                positions = (self.resampling.float() @ positions.float()).to(positions.dtype)
        first = [stock.cls_token + positions[:1]] + ([stock.register_tokens] if self.has_registers else [])
        patches = stock.patch_embeddings(pixel_values) + positions[1:]
        hidden = torch.cat([*(each.expand(len(patches), -1, -1) for each in first), patches], dim=1)
        return passing_over(dropout_like(stock.dropout, hidden), [stock.mask_token] if self.has_mask_token else [])


class StaticDinov2(StaticViT):
    stock_class: ClassVar[Any] = transformers.Dinov2ForImageClassification
    name = "static DINOv2"
    read_tokens = None

    def __init__(self, model: Any, size: tuple[int, int], kernels: Kernels, recompute: bool = False) -> None:
        super().__init__(model, size, kernels, recompute)
        self.embeddings = ResampledEmbeddings(self.embeddings, size)
        self.first_patch = 1 + (model.config.num_register_tokens if self.embeddings.has_registers else 0)

    def read_out(self, hidden: Tensor) -> Tensor:
        hidden = self.norm(hidden)
        logits: Tensor = self.model.classifier(torch.cat([hidden[:, 0], hidden[:, self.first_patch :].mean(1)], dim=1))
        return logits


class StaticDinov2WithRegisters(StaticDinov2):
    stock_class = transformers.Dinov2WithRegistersForImageClassification
    name = "static DINOv2 with registers"


RELATIVES = (StaticViT, StaticDeiT, StaticDistilledDeiT, StaticDinov2, StaticDinov2WithRegisters)
