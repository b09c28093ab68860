"""What `lora`, `sft` and `dpo` make of the later rows of a stream."""

from collections.abc import Callable, Sequence
from functools import partial

from gaudi_core.common.console import notice
from gaudi_core.data.heads import Head
from gaudi_core.kernels.loss import LEAST_ROWS_PER_CHUNK
from gaudi_core.training.row_stream import Feed
from gaudi_core.training.task import Shape
from gaudi_llm.arguments import TuningArguments
from gaudi_llm.data.encoding import Encoder, Example
from gaudi_llm.data.preparation import check_later, window_blocks
from gaudi_llm.models.task import LanguageModelling
from gaudi_llm.trl_arguments import DpoArguments


def feed(
    head: Head,
    encoder: Encoder,
    task: LanguageModelling,
    args: TuningArguments,
    check_tokens: Callable[[Sequence[Example]], None],
) -> Feed:
    """`check_tokens` raises for examples that the model cannot take."""
    if args.dataset_concatenation and args.max_train_samples:
        notice("With --streaming, --max_train_samples counts rows, and not blocks.")

    def join(examples: list[Example]) -> list[Sequence[Example]]:
        """What stays together when a window is shuffled."""
        examples = window_blocks(examples, args.max_seq_length) if args.dataset_concatenation else examples
        if examples:
            check_tokens(examples)
        sides = 2 if isinstance(args, DpoArguments) else 1
        return [examples[start : start + sides] for start in range(0, len(examples), sides)]

    return Feed(
        head,
        check=partial(check_later, encoder=encoder, args=args),
        examples=lambda groups: task.batched([example for group in groups for example in group]),
        join=join,
        limit=partial(_within, task.longest),
    )


def _within(longest: int, shape: Shape) -> Shape:
    """A padded row must not be wider than the model's positions."""
    tokens, examples, width, scored, *narrower = shape
    width = min(width, longest)
    scored = -(-min(scored, examples * width) // LEAST_ROWS_PER_CHUNK) * LEAST_ROWS_PER_CHUNK
    return min(tokens, examples * width), examples, width, scored, *(min(each, width) for each in narrower)
