"""The memory that a job needs on each device."""

from typing import Any

from gaudi_core.training.memory import Estimate, Setup
from gaudi_llm.arguments import TuningArguments
from gaudi_llm.kernels.experts import expert_layers, stacked_weights
from gaudi_llm.kernels.nf4 import GROUP
from gaudi_llm.models.anatomy import features, narrowable_layers, repeated_blocks

_NF4_BYTES = 1 / 2 + 2 / GROUP


def estimate_memory(empty: Any, args: TuningArguments, tokens_per_row: float) -> Estimate:
    """`empty` is the model without values, in which the trained weights ask for a gradient.

    Logits are left out, as only one chunk of them ever exists.
    """
    blocks = repeated_blocks(empty)
    trained = sum(weight.numel() for weight in empty.parameters() if weight.requires_grad)
    frozen = {weight for block in blocks for weight in block.parameters() if not weight.requires_grad}
    block_weights = sum(weight.numel() for weight in frozen)
    other_weights: int = empty.num_parameters() - trained - block_weights
    layers = [[each for name, each in narrowable_layers(b).items() if "lora_" not in name] for b in blocks]
    narrowable = sum(weight.numel() for weight in {each.weight for block in layers for each in block} & frozen)
    stacks = [weight for layer in expert_layers(empty) for weight in stacked_weights(layer).values()]
    narrowable += sum(weight.numel() for weight in stacks if not weight.requires_grad)
    hidden: int = empty.get_input_embeddings().weight.shape[1]
    # What a block keeps of each token for its backward pass: about each projection's result and its input.
    sizes = [features(each) for block in layers[:1] for each in block]
    kept = sum(outputs for _, outputs in sizes) + max([0, *(inputs for inputs, _ in sizes)])

    def estimate(setup: Setup) -> float:
        narrow_bytes = _NF4_BYTES if setup.nf4 else 1 if setup.fp8 else setup.value_bytes
        stored = narrowable * narrow_bytes + (block_weights - narrowable) * setup.value_bytes
        if setup.stage == 3 and blocks:  # a block in use and the next one are whole
            stored = min(stored, (0 if setup.offloads_weights else stored / setup.ranks) + 2 * stored / len(blocks))
        if not args.do_train:
            values = kept
        else:
            values = len(blocks) * hidden + 2 * kept if setup.recomputes else (len(blocks) + 1) * kept
        activations = values * setup.batch_size * tokens_per_row
        in_training = stored + (other_weights + activations) * setup.value_bytes + setup.trained_bytes(trained)
        return max(in_training, 4.0 * trained)  # trained weights are whole, in fp32, until they are sharded

    return estimate
