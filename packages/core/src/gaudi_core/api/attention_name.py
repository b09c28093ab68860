"""Letting `from_pretrained` take `attn_implementation="gaudi_fused_sdpa"`, without loading torch to say so."""

import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gaudi_core.config.arguments import GAUDI_ATTENTION

_REGISTRY = "transformers.modeling_utils"


def _register(module: Any) -> None:
    """As PyTorch's attention. `prepare_stock` puts the fused kernel in its place, once it is checked on the device."""
    from transformers.masking_utils import AttentionMaskInterface

    for interface in (module.AttentionInterface, AttentionMaskInterface):
        interface.register(GAUDI_ATTENTION, interface()["sdpa"])


class _AfterImport(MetaPathFinder):
    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if fullname != _REGISTRY:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _AfterImport))
        spec: Any = next(filter(None, (finder.find_spec(fullname, path, target) for finder in others)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _REGISTRY:  # a loader may serve several modules
                    _register(module)

            spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]


def register_attention() -> None:
    """Now, or as soon as transformers' registry is imported."""
    if _REGISTRY in sys.modules:
        _register(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _AfterImport())
