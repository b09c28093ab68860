"""A static forward pass over the encoder and the decoder of a stock Whisper.

The encoder always attends over 30 s, padding included, as the model was trained to. The decoder's tokens are packed.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gaudi_audio.kernels.spectrogram import LogMel
from gaudi_core.kernels.attention import Attention, masked_score
from gaudi_core.kernels.caching import remember
from gaudi_core.kernels.dropout import dropout
from gaudi_core.kernels.grids import Grids
from gaudi_core.kernels.lora import merged_weight
from gaudi_core.kernels.recompute import run_block
from gaudi_core.kernels.rows import take_rows


class Slot(NamedTuple):
    """Where the one new token of each row goes, among the `size` that a decoder keeps."""

    position: Tensor
    size: int


class _Block(nn.Module):
    """What the layers of both stacks share."""

    index: Tensor
    """A tensor, so that all blocks share their compiled code."""

    def __init__(self, layer: Any, attention: Attention, dtype: torch.dtype, index: int) -> None:
        super().__init__()
        self.register_buffer("index", torch.tensor([index]), persistent=False)
        self.layer, self.attention, self.dtype = layer, attention, dtype

    def _rate(self, rate: float) -> float:
        return rate if self.training else 0.0

    def _heads(self, hidden: Tensor, *projections: nn.Module) -> list[Tensor]:
        """`[..., heads, size]` each, in the dtype of fused kernels, which autocast does not reach."""
        size = self.layer.self_attn.head_dim
        return [each(hidden).to(self.dtype).unflatten(-1, (-1, size)) for each in projections]

    def _mix(self, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
        rate = self._rate(self.layer.self_attn.dropout)
        return self.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None, rate, causal).transpose(
            1, 2
        )

    def _add(self, hidden: Tensor, projection: nn.Module, inner: Tensor) -> Tensor:
        return hidden + dropout(projection(inner), self._rate(self.layer.dropout))

    def _finish(self, hidden: Tensor, skipped: Tensor, gates: Tensor | None) -> Tensor:
        layer = self.layer
        inner = layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden)))
        output = self._add(hidden, layer.fc2, dropout(inner, self._rate(layer.activation_dropout)))
        if output.dtype == torch.float16:  # some checkpoints overflow
            output = output.clamp(-64_000, 64_000)
        return output if gates is None else torch.where(gates.index_select(0, self.index), output, skipped)


class EncoderBlock(_Block):
    def forward(self, hidden: Tensor, gates: Tensor | None) -> Tensor:
        stock = self.layer.self_attn
        q, k, v = self._heads(self.layer.self_attn_layer_norm(hidden), stock.q_proj, stock.k_proj, stock.v_proj)
        return self._finish(self._add(hidden, stock.out_proj, self._mix(q, k, v).flatten(2)), hidden, gates)


class DecoderBlock(_Block):
    def forward(self, hidden: Tensor, states: Tensor, layout: Grids | Slot, gates: Tensor | None) -> Tensor:
        """`hidden` is `[tokens, width]`, and `states` the encoder's `[clips, frames, width]`."""
        layer, own, cross = self.layer, self.layer.self_attn, self.layer.encoder_attn
        projected = self._heads(layer.self_attn_layer_norm(hidden), own.q_proj, own.k_proj, own.v_proj)
        if isinstance(layout, Slot):
            mixed, grids = self._recall(projected, layout), Grids(((len(hidden), 1),))
        else:
            mixed, grids = layout.map(lambda q, k, v: self._mix(q, k, v, causal=True), projected), layout
        output = self._add(hidden, own.out_proj, mixed.flatten(1))
        queries = self._heads(layer.encoder_attn_layer_norm(output), cross.q_proj)
        heard = grids.map(lambda grid: self._listen(grid, states), queries)
        return self._finish(self._add(output, cross.out_proj, heard.flatten(1)), hidden, gates)

    def _recall(self, projected: list[Tensor], slot: Slot) -> Tensor:
        q, k, v = (each.unsqueeze(2) for each in projected)
        keys, values = remember(self, k, v, slot.position, slot.size)
        is_written = torch.arange(slot.size, device=q.device) <= slot.position
        mask = torch.where(is_written, 0, masked_score(q.dtype)).to(q.dtype).expand(len(q), 1, 1, -1)
        return self.attention(q, keys, values, mask, 0.0).squeeze(2)

    def _listen(self, queries: Tensor, states: Tensor) -> Tensor:
        """Attention from `[clips, tokens, heads, size]` to the encoder's states."""
        stock, (clips, tokens, heads, size) = self.layer.encoder_attn, queries.shape
        is_random = self.training and (stock.dropout > 0 or {type(stock.k_proj), type(stock.v_proj)} != {nn.Linear})
        if tokens >= size or is_random:
            keys, values = self._heads(states, stock.k_proj, stock.v_proj)
            return self._mix(queries, keys, values)
        # For few tokens it is cheaper to take them through both projections than to project 1,500 frames.
        # So decoding also keeps no keys and values of the audio, which are most of a stock cache.
        to_key, to_value = (
            merged_weight(each).to(self.dtype).view(heads, size, -1) for each in (stock.k_proj, stock.v_proj)
        )
        wide = (queries.flatten(0, 1).transpose(0, 1) * size**-0.5) @ to_key
        weights = (wide.transpose(0, 1).reshape(clips, tokens * heads, -1) @ states.mT).softmax(dim=-1)
        mixed = (weights.to(states.dtype) @ states).view(clips * tokens, heads, -1)
        heard: Tensor = (mixed.transpose(0, 1) @ to_value.mT).transpose(0, 1)
        bias: Tensor = stock.v_proj.bias.view(heads, size).to(heard.dtype)
        return (heard + bias).reshape(queries.shape)


class _Stack(nn.Module):
    def __init__(
        self, stock: Any, kind: type[_Block], attention: Attention, dtype: torch.dtype, recompute: bool
    ) -> None:
        super().__init__()
        self.stock, self.dtype, self.recompute = stock, dtype, recompute
        self.blocks = nn.ModuleList(kind(layer, attention, dtype, index) for index, layer in enumerate(stock.layers))

    def run_blocks(self, hidden: Tensor, *others: Any) -> Tensor:
        for block in self.blocks:
            hidden = run_block(block, hidden, *others, recompute=self.recompute)
        return hidden

    def _run(self, hidden: Tensor, *others: Any) -> Tensor:
        hidden = self.run_blocks(dropout(hidden, self.stock.dropout if self.training else 0.0), *others)
        normed: Tensor = self.stock.layer_norm(hidden)
        return normed.to(self.dtype)


class Encoder(_Stack):
    """Maps the inputs that `WhisperAudio` makes to states of `[clips, frames, width]`."""

    def __init__(self, stock: Any, extractor: Any, attention: Attention, dtype: torch.dtype, recompute: bool) -> None:
        super().__init__(stock, EncoderBlock, attention, dtype, recompute)
        self.log_mel = LogMel(extractor)

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        stock, features = self.stock, self.log_mel(inputs["signals"])
        if "time_mask" in inputs:
            features = torch.where(inputs["time_mask"].unsqueeze(2) | inputs["bin_mask"].unsqueeze(1), 0, features)
        # In the weights' dtype, in case a custom autocast list lacks conv1d.
        hidden = functional.gelu(stock.conv1(features.mT.to(stock.conv1.weight.dtype)))
        hidden = functional.gelu(stock.conv2(hidden.to(stock.conv2.weight.dtype))).mT
        # The signals end in silence. Each later frame equals the last but one, except for the one at the edge.
        if (missing := stock.max_source_positions - hidden.shape[1]) > 0:
            hidden = torch.cat([hidden[:, :-1], hidden[:, -2:-1].expand(-1, missing, -1), hidden[:, -1:]], dim=1)
        return {"states": self._run((hidden + stock.embed_positions.weight).contiguous(), inputs.get("encoder_gates"))}


class Decoder(_Stack):
    def __init__(self, stock: Any, attention: Attention, dtype: torch.dtype, recompute: bool) -> None:
        super().__init__(stock, DecoderBlock, attention, dtype, recompute)

    def forward(
        self, ids: Tensor, positions: Tensor, states: Tensor, layout: Grids | Slot, gates: Tensor | None
    ) -> Tensor:
        hidden = self.stock.embed_tokens(ids) + take_rows(self.stock.embed_positions.weight, positions)
        return self._run(hidden, states, layout, gates)
