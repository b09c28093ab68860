"""Loading and saving through stock transformers, with its errors put in our words."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from gaudi_core.common.errors import UserError, first_line
from gaudi_core.config.arguments import ModelArguments

__all__ = ["hub_options", "load_pretrained", "quiet_transformers"]


def load_pretrained(loader: Any, what: str, name: str, args: ModelArguments, **options: Any) -> Any:
    """Call `loader.from_pretrained`. `what` names the thing in an error, such as "config"."""
    try:
        with quiet_transformers():
            options |= hub_options(name, args)
            return loader.from_pretrained(name, trust_remote_code=args.trust_remote_code, **options)
    except Exception as error:  # a damaged file raises nearly any kind, and tokenizers raises the bare one
        cure = (
            "The folder must hold what save_pretrained writes."
            if Path(name).is_dir()
            else "There is no such folder. If it is a Hub id, check its spelling and the network; "
            "a gated or private model needs --token."
        )
        if "trust_remote_code" in str(error):
            cure = "If you trust its authors, add --trust_remote_code."
        raise UserError(f"Cannot load the {what} of {name}: {first_line(error)}.\n{cure}") from error


def hub_options(name: str, args: ModelArguments) -> dict[str, Any]:
    """For `from_pretrained`. `--model_revision` applies to the model's own repository alone."""
    revision = args.model_revision if name == args.model_name_or_path else "main"
    return {"revision": revision, "cache_dir": args.cache_dir, "token": args.token}


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' load reports. Callers say in a line what matters of them."""
    verbosity = transformers.logging.get_verbosity()
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Saving imports DeepSpeed if it is installed, which takes seconds and on a Gaudi turns on slow, exact kernels.
    hides_deepspeed = "deepspeed" not in sys.modules
    if hides_deepspeed:
        sys.modules["deepspeed"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hides_deepspeed:
            del sys.modules["deepspeed"]
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()


def cpu_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The model's tensors on the host. Tied weights stay one tensor, which is how transformers spots them."""
    tensors = model.state_dict(keep_vars=True)
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    copies = {key: tensor.detach().cpu() for key, tensor in distinct.items()}
    return {name: copies[id(tensor)] for name, tensor in tensors.items()}
