"""`GaudiSeq2SeqTrainer` and its arguments: evaluation by generating."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gaudi_core.api.arguments import GaudiTrainingArguments
from gaudi_core.api.trainer import GaudiTrainer
from gaudi_core.common.errors import UserError, first_line
from gaudi_core.config.flags import flag, ignored

_DEFAULT_LENGTH = 20  # of `generate`


@dataclass(kw_only=True, init=False)
class GaudiSeq2SeqTrainingArguments(GaudiTrainingArguments):
    """With those of generation."""

    predict_with_generate: bool = flag(False, "predictions are generated tokens, not logits")
    generation_max_length: int | None = flag(None, "generate's max_length (default: the config's)", minimum=1)
    generation_num_beams: int | None = flag(None, "generate's num_beams (default: the config's)", minimum=1)
    generation_config: object | str | None = flag(
        None, "a generation config to use in place of the model's: a file, a folder or a Hub name"
    )
    sortish_sampler: bool | None = ignored("--group_by_length puts rows of like length together")

    def _value(self, name: str) -> Any:
        value = super()._value(name)
        return value.to_diff_dict() if hasattr(value, "to_diff_dict") else value  # for run.json


class GaudiSeq2SeqTrainer(GaudiTrainer):
    """With `predict_with_generate`, the further keywords of `evaluate` and `predict` go to the model's `generate`."""

    args: GaudiSeq2SeqTrainingArguments

    def __init__(
        self, model: Any = None, gaudi_config: Any = None, args: Any = None, *more: Any, **keywords: Any
    ) -> None:
        args = GaudiSeq2SeqTrainingArguments() if args is None else args
        if not isinstance(args, GaudiSeq2SeqTrainingArguments):
            raise UserError("The args of GaudiSeq2SeqTrainer must be gaudi_core's GaudiSeq2SeqTrainingArguments.")
        super().__init__(model, gaudi_config, args, *more, **keywords)
        self._gen_kwargs: dict[str, Any] = {}
        self._generator: Any = None
        if args.generation_config is not None:
            from gaudi_core.api.inputs import unwrapped

            unwrapped(self.model).generation_config = self.load_generation_config(args.generation_config)

    @staticmethod
    def load_generation_config(gen_config_arg: Any) -> Any:
        """A `GenerationConfig`, which is copied, or its file, folder or name on the Hub."""
        from transformers import GenerationConfig

        try:
            if isinstance(gen_config_arg, GenerationConfig):
                config = copy.deepcopy(gen_config_arg)
            elif (path := Path(gen_config_arg)).is_file():
                config = GenerationConfig.from_pretrained(path.parent, path.name)
            else:
                config = GenerationConfig.from_pretrained(gen_config_arg)
            config.validate(strict=True)  # or saving would fail, after the training
        except (OSError, ValueError) as error:
            reason = " ".join(str(error).split()) if isinstance(error, ValueError) else first_line(error)
            raise UserError(f"--generation_config cannot be used: {reason}") from error
        return config

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **gen_kwargs: Any,
    ) -> dict[str, Any]:
        if isinstance(sets := self.eval_dataset if eval_dataset is None else eval_dataset, Mapping):
            metrics: dict[str, Any] = {}
            for name, each in sets.items():  # here, so that each gets the keywords
                metrics |= self.evaluate(
                    name if eval_dataset is None else each,
                    ignore_keys=ignore_keys,
                    metric_key_prefix=f"{metric_key_prefix}_{name}",
                    **gen_kwargs,
                )
            return metrics
        self._take(gen_kwargs)
        return super().evaluate(eval_dataset, ignore_keys=ignore_keys, metric_key_prefix=metric_key_prefix)

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **gen_kwargs: Any,
    ) -> Any:
        self._take(gen_kwargs)
        return super().predict(test_dataset, ignore_keys=ignore_keys, metric_key_prefix=metric_key_prefix)

    def _take(self, gen_kwargs: dict[str, Any]) -> None:
        self._gen_kwargs = {name: value for name, value in gen_kwargs.items() if value is not None}
        if self._gen_kwargs and not self.args.predict_with_generate:
            raise UserError(f"Generating with {', '.join(self._gen_kwargs)} needs predict_with_generate=True.")

    def prediction_step(
        self,
        model: Any,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **gen_kwargs: Any,
    ) -> tuple[Any, Any, Any]:
        """The loss, the generated tokens and the labels. The last two are padded to the greatest length allowed."""
        from gaudi_core.api.generation import Generator

        if prediction_loss_only or not self.args.predict_with_generate:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys=ignore_keys)
        labels = inputs.get("labels")
        loss = (
            None if labels is None else super().prediction_step(model, dict(inputs), True, ignore_keys=ignore_keys)[0]
        )
        if self._generator is None or self._generator.model is not model:
            self._generator = Generator(model, self._runtime)
        given = {name: value for name, value in (gen_kwargs or self._gen_kwargs).items() if value is not None}
        length = None if "max_new_tokens" in given else self.args.generation_max_length
        flags = {"max_length": length, "num_beams": self.args.generation_num_beams}
        options = {name: value for name, value in flags.items() if value is not None} | given
        tokens = self._generator.generate(self._prepare_inputs(inputs), options)
        return loss, self._padded(tokens, model.generation_config), self._padded(labels, model.generation_config)

    def _padded(self, tokens: Any, config: Any) -> Any:
        """As transformers pads them: to the length in the model's generation config."""
        from torch.nn.functional import pad

        length = max(config.max_length or _DEFAULT_LENGTH, (config.max_new_tokens or 0) + 1)
        if tokens is None or tokens.shape[-1] >= length:
            return tokens
        owners = (getattr(self.processing_class, "tokenizer", self.processing_class), config)
        ids = (getattr(owner, name, None) for owner in owners for name in ("pad_token_id", "eos_token_id"))
        if (pad_id := next((each for each in ids if isinstance(each, int)), None)) is None:
            raise UserError("Generated tokens need a pad_token_id. Set one in the tokenizer or the generation config.")
        return pad(tokens, (0, length - tokens.shape[-1]), value=pad_id)
