"""The flags of the commands that apply a trained model to many inputs."""

from dataclasses import dataclass

from gaudi_core.config.arguments import DataArguments
from gaudi_core.config.flags import Arguments, flag, with_default

__all__ = ["InputArguments", "PredictionArguments"]


@dataclass(kw_only=True)
class InputArguments(Arguments):
    """Inputs."""

    skip_bad_samples: bool = flag(False, "go on without faulty inputs, and name each on standard error")
    encoding: str | None = with_default(DataArguments, "encoding", None)


@dataclass(kw_only=True)
class PredictionArguments(InputArguments):
    """Prediction."""

    top_k: int | None = flag(None, "print this many of a classifier's likeliest labels, with their scores", minimum=1)
