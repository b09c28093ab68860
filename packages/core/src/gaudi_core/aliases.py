"""Import paths of earlier releases and of optimum-habana, served from where their names are now."""

import importlib
import sys
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from gaudi_core.api.missing import explain_module, explain_name

_ROOT = "gaudi_core."
# A module, or `module:name`. Pickles also name the classes that public functions return.
ALIASES = {
    "arguments": "config.arguments",
    "classification": "recipes.classification",
    "cli": "recipes.program",
    "config:GaudiConfig": "config.gaudi_config:GaudiConfig",
    "console": "common.console",
    "data.sources": "data.splits",
    "data.sources:doubt_held_out": "data.splits:warn_of_leakage",
    "demo": "recipes.demo",
    "distributed.world:World": "runtime.world:World",
    "distributed.zero_config:ZeroConfig": "config.zero_config:ZeroConfig",
    "distributed.zero_library": "runtime.zero_library",
    "engine": "training.placement",
    "engine:Inference": "training.inference:Inference",
    "errors": "common.errors",
    "evaluation:read_outputs": "training.inference:read_outputs",
    "files": "common.files",
    "flags": "config.flags",
    "memory": "training.memory",
    "models": "storage.models",
    "output": "storage.output",
    "prefetch": "common.prefetch",
    "pretrained": "storage.pretrained",
    "progress": "common.progress",
    "recipe": "recipes.run",
    "recompute": "kernels.recompute",
    "runtime:start_runtime": "runtime.start:start_runtime",
    "selfcheck": "runtime.selfcheck",
    "shapes": "training.shapes",
    "shapes:ShapePlan": "training.shapes:ShapePlan",
    "state:TrainerState": "storage.state:TrainerState",
    "task": "training.task",
    "task:Visit": "training.task:StepSeed",
}
# optimum-habana's paths, after `optimum.habana.`, of names that are the same here.
ALIASES |= {
    f"{module}:{new.partition(':')[2]}": new
    for new, modules in {
        "api.arguments:GaudiTrainingArguments": ("transformers", "transformers.training_args"),
        "api.trainer:GaudiTrainer": ("transformers", "transformers.trainer"),
        "api.seq2seq:GaudiSeq2SeqTrainer": ("transformers", "transformers.trainer_seq2seq"),
        "api.seq2seq:GaudiSeq2SeqTrainingArguments": ("transformers", "transformers.training_args_seq2seq"),
        "api.utils:adapt_transformers_to_gaudi": ("transformers.modeling_utils",),
        "api.utils:check_optimum_habana_min_version": ("utils",),
        "api.utils:set_seed": ("utils",),
        "api.utils:warn0": ("utils",),
        "config.gaudi_config:GaudiConfig": ("transformers", "transformers.gaudi_configuration"),
    }.items()
    for module in modules
}
OLD_MODULES = {old.partition(":")[0] for old in ALIASES}
_STILL_FOLDERS = ("config", "runtime")
_SERVED_FOLDERS = ("distributed", "transformers", "utils")


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        old = fullname.removeprefix(_ROOT)
        if old == fullname:
            return None
        if old in (*OLD_MODULES, *_SERVED_FOLDERS):
            return ModuleSpec(fullname, self, is_package=old in _SERVED_FOLDERS)
        explain_module(old)
        return None

    def exec_module(self, module: ModuleType) -> None:
        names: dict[str, object] = {}
        for old, new in ALIASES.items():
            (old_module, _, old_name), (new_module, _, new_name) = old.partition(":"), new.partition(":")
            if _ROOT + old_module == module.__name__:
                source = vars(importlib.import_module(_ROOT + new_module))
                names |= {old_name: source[new_name]} if old_name else {key: source[key] for key in source["__all__"]}
        vars(module).update(names, __all__=list(names))
        if (old := module.__name__.removeprefix(_ROOT)).startswith(_SERVED_FOLDERS):
            vars(module)["__getattr__"] = partial(_lacking, old)


def _lacking(module: str, name: str) -> NoReturn:
    explain_name(module, name)
    raise AttributeError(f"module {(_ROOT + module).rstrip('.')!r} has no attribute {name!r}")


def install() -> None:
    """Make the old paths importable. Real modules win, since this finder is asked last."""
    sys.meta_path.append(importer := _Importer())
    for folder in _STILL_FOLDERS:
        importer.exec_module(importlib.import_module(_ROOT + folder))


def old_module(name: str) -> ModuleType:
    """For `gaudi_core.errors` and the like, which needed no import of their own."""
    if name not in OLD_MODULES:
        _lacking("", name)
    return importlib.import_module(_ROOT + name)
