"""Fine-tune Hugging Face models on Intel Gaudi. Importing this package does not import torch."""

from gaudi_core.config import GaudiConfig
from gaudi_core.environment import configure
from gaudi_core.errors import UserError

__all__ = ["GaudiConfig", "UserError", "configure"]
