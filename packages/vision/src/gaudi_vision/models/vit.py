"""A static forward pass over a stock `ViTForImageClassification`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import ViTForImageClassification

from gaudi_core.kernels.dropout import dropout_like
from gaudi_vision.models.layers import Kernels, StaticClassifier, add_feed_forward, count_weights


class Block(nn.Module):
    def __init__(self, layer: Any, kernels: Kernels, is_last: bool) -> None:
        super().__init__()
        self.layer = layer
        self.kernels = kernels
        self.is_last = is_last

    def forward(self, hidden: Tensor) -> Tensor:
        layer, stock, kernels = self.layer, self.layer.attention, self.kernels
        queries = normed = layer.layernorm_before(hidden).to(kernels.linear_dtype)  # one cast for three projections
        if self.is_last:  # the head reads the first token alone, so the others serve only as keys and values
            hidden, queries = hidden[:, :1], normed[:, :1]
        q, k, v = (
            # Autocast does not reach fused kernels, so their inputs are cast here.
            each.to(kernels.dtype).unflatten(-1, (-1, stock.head_dim)).transpose(1, 2)
            for each in (stock.q_proj(queries), stock.k_proj(normed), stock.v_proj(normed))
        )
        mixed = kernels.attention(q, k, v, None, stock.attention_dropout if self.training else 0.0)
        attended = stock.o_proj(mixed.transpose(1, 2).flatten(2).to(kernels.linear_dtype))
        return add_feed_forward(layer, hidden + dropout_like(layer.dropout, attended))


class StaticViT(StaticClassifier):
    stock_class = ViTForImageClassification
    name = "static ViT"
    fuses_attention = True

    def __init__(self, model: Any, size: tuple[int, int], kernels: Kernels, recompute: bool = False) -> None:
        super().__init__(model, size, kernels, recompute)
        layers = model.vit.layers
        self.blocks = nn.ModuleList(Block(layer, kernels, layer is layers[-1]) for layer in layers)
        per_token = count_weights(layers[:-1]) + 2 * count_weights(layers[-1].attention.k_proj)
        self.flops = 6.0 * per_token * model.vit.embeddings.position_embeddings.shape[1]

    @staticmethod
    def narrow_sizes(config: Any) -> dict[str, int | Sequence[int]]:
        return {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}

    def forward(self, pixel_values: Tensor) -> Tensor:
        hidden = self.run_blocks(self.model.vit.embeddings(pixel_values))
        logits: Tensor = self.model.classifier(self.model.vit.layernorm(hidden[:, 0]))
        return logits
