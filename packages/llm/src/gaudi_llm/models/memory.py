"""The memory that a LoRA job needs on each device."""

from typing import Any

from torch import nn

from gaudi_core.training.memory import Estimate, Setup
from gaudi_llm.arguments import LoraArguments
from gaudi_llm.models.loading import repeated_blocks


def estimate_memory(empty: Any, args: LoraArguments, tokens_per_row: float) -> Estimate:
    """`empty` is the base model without values. Logits are left out, as only one chunk of them ever exists."""
    blocks = repeated_blocks(empty)
    block_weights = sum(weight.numel() for block in blocks for weight in block.parameters())
    other_weights: int = empty.num_parameters() - block_weights
    layers = {name: each for name, each in blocks[0].named_modules() if type(each) is nn.Linear} if blocks else {}
    targets = ",".join(args.lora_target_modules or ["q_proj", "v_proj"])
    adapted = [each for name, each in layers.items() if "all-linear" in targets or name.rpartition(".")[2] in targets]
    trained = len(blocks) * args.lora_rank * sum(each.in_features + each.out_features for each in adapted)
    hidden: int = empty.get_input_embeddings().embedding_dim
    # What a block keeps of each token for its backward pass: about each projection's result and its input.
    kept = sum(each.out_features for each in layers.values()) + max([0, *(e.in_features for e in layers.values())])

    def estimate(setup: Setup) -> float:
        stored: float = block_weights * (1 if setup.fp8 else setup.value_bytes)
        if setup.stage == 3 and blocks:  # a block in use and the next one are whole
            stored = min(stored, (0 if setup.offloads_weights else stored / setup.ranks) + 2 * stored / len(blocks))
        if not args.do_train:
            values = kept
        else:
            values = len(blocks) * hidden + 2 * kept if setup.recomputes else (len(blocks) + 1) * kept
        activations = values * setup.batch_size * tokens_per_row
        return stored + (other_weights + activations) * setup.value_bytes + setup.trained_bytes(trained) * args.do_train

    return estimate
