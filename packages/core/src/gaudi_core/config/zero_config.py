"""`--deepspeed`: from a user's file, or a preset, to settings that agree with the flags. Nothing here imports torch."""

import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.common.files import read_json_object
from gaudi_core.config.arguments import TrainingArguments

ZERO = "zero_optimization"
_AUTO = "auto"
# As Intel runs them on a Gaudi, where overlapping and copying gradients cost more than they gain.
_PRESETS: dict[str, dict[str, Any]] = {
    f"zero{stage}": {ZERO: {"stage": stage, "overlap_comm": False, "contiguous_gradients": False}}
    for stage in (1, 2, 3)
}
_FLAGS = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.betas.0": "adam_beta1",
    "optimizer.params.betas.1": "adam_beta2",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
}
_BY_HIDDEN_SIZE: dict[str, Callable[[int], int]] = {
    f"{ZERO}.reduce_bucket_size": lambda hidden: hidden * hidden,
    f"{ZERO}.stage3_prefetch_bucket_size": lambda hidden: int(0.9 * hidden * hidden),
    f"{ZERO}.stage3_param_persistence_threshold": lambda hidden: 10 * hidden,
}
_BY_RUN_LENGTH = ("scheduler.params.warmup_num_steps", "scheduler.params.total_num_steps")
_GATHERED = "the saved model is always whole"
_NO_EFFECT = {
    f"{ZERO}.find_unused_parameters": "a dropped layer always gets a zero gradient",
    f"{ZERO}.stage3_gather_16bit_weights_on_model_save": _GATHERED,
    f"{ZERO}.stage3_gather_fp16_weights_on_model_save": _GATHERED,
    f"{ZERO}.cpu_offload_use_pin_memory": "pin_memory in offload_optimizer has replaced it",
    "steps_per_print": "--logging_steps sets the log lines",
    "activation_checkpointing": "--gradient_checkpointing recomputes the blocks",
    "amp": "the bf16 and fp16 blocks set the precision",
    "torch_autocast": "the bf16 and fp16 blocks set the precision",
}
# DeepSpeed has dropped these, and refuses them even when they are off.
_DROPPED = (
    "nebula",
    "sparse_gradients",
    "elasticity",
    "graph_harvesting",
    "curriculum_learning",
    "progressive_layer_drop",
    "eigenvalue",
    f"{ZERO}.mics_shard_size",
    f"{ZERO}.mics_hierarchical_params_gather",
)
_OLD_OFFLOADS = {"cpu_offload": "offload_optimizer", "cpu_offload_params": "offload_param"}
_BLOCKS = (ZERO, "bf16", "fp16", "optimizer", "optimizer.params", "scheduler", "scheduler.params", "timers")


@dataclass(frozen=True)
class ZeroConfig:
    """A DeepSpeed file, reconciled with the flags."""

    name: str
    content: dict[str, Any]
    """Only the values that need the model or the run's length are still "auto"."""

    @classmethod
    def read(cls, args: TrainingArguments, ranks: int) -> "ZeroConfig":
        """Where the file has a value and its flag was left alone, `args` takes that value."""
        given: Any = args.deepspeed  # a script may give the file's content
        name, content = ("The DeepSpeed config", given) if isinstance(given, dict) else (given, _PRESETS.get(given))
        if content is None and not os.path.exists(name):  # noqa: PTH110 - Path raises on a long text
            raise UserError(f"--deepspeed {name} is no file. Give a JSON file, or one of {', '.join(_PRESETS)}.")
        config = cls(name, read_json_object(Path(name)) if content is None else copy.deepcopy(content))
        config._modernise()
        config._agree_with(args, ranks)
        config._settle()
        return config

    @property
    def stage(self) -> int:
        return int(self.content[ZERO]["stage"])

    @property
    def uses_our_adamw(self) -> bool:
        """DeepSpeed's Adam decays weights as AdamW does, unless the file says otherwise."""
        kind = str(self.get("optimizer.type") or "adamw").lower()
        return kind == "adamw" or (kind == "adam" and self.get("optimizer.params.adam_w_mode") is not False)

    def offloads(self, what: str) -> bool:
        """`what` is "optimizer" or "param"."""
        return self.get(f"{ZERO}.offload_{what}.device") not in (None, "none")

    def get(self, path: str) -> Any:
        return _owner(self.content, path).get(path.rpartition(".")[2])

    def resolved(self, precision: str, hidden_size: int) -> dict[str, Any]:
        """What DeepSpeed gets. The learning rate comes from the loop, so there is no scheduler in it."""
        filled = ZeroConfig(self.name, copy.deepcopy(self.content))
        for path, size in _BY_HIDDEN_SIZE.items():
            if self.get(path) == _AUTO:
                filled._set(path, size(hidden_size))
        for kind in ("bf16", "fp16"):
            filled._set(f"{kind}.enabled", precision == kind)
        return {key: value for key, value in filled.content.items() if key != "scheduler"}

    def _set(self, path: str, value: Any) -> None:
        *parents, key = path.split(".")
        block = self.content
        for parent in parents:
            block = block.setdefault(parent, {})
        block[key] = value

    def _modernise(self) -> None:
        if "bfloat16" in self.content:
            self.content.setdefault("bf16", self.content.pop("bfloat16"))
        if isinstance(self.get(ZERO), bool):
            self._set(ZERO, {"stage": int(self.get(ZERO))})
        for path in (*_BLOCKS, "timers.throughput"):
            if not isinstance(_owner(self.content, path).get(path.rpartition(".")[2], {}), dict):
                raise UserError(f"{self.name}: {path} must be a JSON object.")
        for old, new in _OLD_OFFLOADS.items():
            if self.content.get(ZERO, {}).pop(old, False):
                self.content[ZERO].setdefault(new, {"device": "cpu"})
        for path, value in list(_leaves(self.content)):
            if isinstance(value, float) and value.is_integer():  # such as 2e8
                self._set(path, int(value))
        values = {path: self.get(path) for path in _DROPPED}
        off = [
            path
            for path, value in values.items()
            if value in (False, -1) or (isinstance(value, dict) and not value.get("enabled"))
        ]
        for path, reason in (_NO_EFFECT | dict.fromkeys(off, "it is off")).items():
            if _owner(self.content, path).pop(path.rpartition(".")[2], None) is not None:
                notice(f"{self.name}: {path} has no effect, since {reason}.")

    def _agree_with(self, args: TrainingArguments, ranks: int) -> None:
        betas = self.get("optimizer.params.betas")
        if betas is not None:
            self._set(
                "optimizer.params.betas",
                dict(zip("01", betas if isinstance(betas, list) else [betas] * 2, strict=False)),
            )
        if (
            self.get("scheduler.type") in ("WarmupLR", "WarmupDecayLR")
            and self.get("scheduler.params.warmup_max_lr") is None
        ):
            self._set(
                "scheduler.params.warmup_max_lr", _AUTO
            )  # DeepSpeed's default may be 0.001, whatever the flag says
        flags, typed = {entry.name: entry for entry in args.flags()}, args.given_names()
        literals = {path: self.get(path) for path in _FLAGS if self.get(path) not in (None, _AUTO)}
        if "scheduler.params.warmup_max_lr" in literals:  # the scheduler then overrides the optimizer's rate
            literals.pop("optimizer.params.lr", None)
        for path, value in literals.items():
            name = _FLAGS[path]
            try:
                flags[name].check(value)
            except UserError as error:
                raise UserError(f"{self.name}: {path} stands for a flag, and {error}") from None
            if value != getattr(args, name):
                # Published commands pair `--bf16 False` with a file that has it on, to leave the casts to DeepSpeed.
                if name in typed and not (name == "bf16" and value):
                    raise UserError(
                        f"{self.name} has {path} {value}, and --{name} is {getattr(args, name)}. "
                        'Write "auto" in the file, or remove the flag.'
                    )
                notice(f"{self.name} sets --{name} {value}{', over the flag' * (name in typed)}.")
                setattr(args, name, value)
        if args.bf16 and args.fp16:
            raise UserError(f"Both bf16 and fp16 are on, by {self.name} and the flags. Keep one.")
        self._agree_on_batch(args, ranks, may_accumulate="gradient_accumulation_steps" not in {*typed, *literals})
        for path, name in _FLAGS.items():
            if path not in _BY_RUN_LENGTH and (self.get(path) is not None or "." not in path):
                self._set(path, getattr(args, name))
        if betas is not None:
            self._set("optimizer.params.betas", [args.adam_beta1, args.adam_beta2])

    def _agree_on_batch(self, args: TrainingArguments, ranks: int, may_accumulate: bool) -> None:
        rows, total = args.per_device_train_batch_size * ranks, self.content.pop("train_batch_size", _AUTO)
        if total in (_AUTO, rows * args.gradient_accumulation_steps):
            return
        if not (may_accumulate and isinstance(total, int) and total > 0 and total % rows == 0):
            raise UserError(
                f"{self.name} has train_batch_size {total}, but the batch size, accumulation and {ranks} ranks make "
                f'{rows * args.gradient_accumulation_steps}. Write "auto" in the file.'
            )
        args.gradient_accumulation_steps = total // rows
        notice(f"{self.name} sets --gradient_accumulation_steps {total // rows}.")

    def _settle(self) -> None:
        if self.get(f"{ZERO}.stage") in (None, 0):
            notice(f"{self.name} asks for no ZeRO stage. Stage 1 runs, which gives the same result in less memory.")
            self._set(f"{ZERO}.stage", 1)
        if self.get(f"{ZERO}.stage") not in (1, 2, 3):
            raise UserError(f"{self.name}: {ZERO}.stage must be 0, 1, 2 or 3, got {self.get(f'{ZERO}.stage')!r}.")
        if self.stage < 3 and self.content[ZERO].pop("offload_param", None):
            notice(f"{self.name}: {ZERO}.offload_param has no effect below stage 3.")
        if self.uses_our_adamw:
            given = (self.get("optimizer.params") or {}).keys() - {"lr", "betas", "eps", "weight_decay", "adam_w_mode"}
            if given:
                notice(f"{self.name}: the device's AdamW runs, so {listing(sorted(given))} has no effect.")
        if any("mom" in key for key in self.get("scheduler.params") or ()):
            notice(f"{self.name}: the scheduler sets only the learning rate, so its momentum keys have no effect.")
        if self.get("scheduler.params.warmup_min_lr") == _AUTO:
            self._set("scheduler.params.warmup_min_lr", 0)
        later = {*_BY_HIDDEN_SIZE, *_BY_RUN_LENGTH}
        if unknown := [path for path, value in _leaves(self.content) if value == _AUTO and path not in later]:
            notice(f'{self.name}: no flag stands for {listing(unknown)}, so "auto" means DeepSpeed\'s default.')
            for path in unknown:
                del _owner(self.content, path)[path.rpartition(".")[2]]
        if self.get("timers.throughput.synchronized") is None:  # by default they wait for the device in every step
            self._set("timers.throughput.synchronized", False)
        # DeepSpeed tests only its own optimizers, which it would first have to compile.
        self.content.update(zero_allow_untested_optimizer=True, zero_force_ds_cpu_optimizer=False)
        self.content["steps_per_print"] = 2**62


def _owner(content: dict[str, Any], path: str) -> dict[str, Any]:
    """The block that holds `path`, or an empty one."""
    for parent in path.split(".")[:-1]:
        content = content[parent] if isinstance(content.get(parent), dict) else {}
    return content


def _leaves(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
