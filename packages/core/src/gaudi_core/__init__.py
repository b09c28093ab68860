"""Fine-tune Hugging Face models on Intel Gaudi. Importing this package does not import torch."""

from gaudi_core.api.arguments import GaudiTrainingArguments
from gaudi_core.api.trainer import GaudiTrainer
from gaudi_core.config import GaudiConfig
from gaudi_core.environment import configure
from gaudi_core.errors import UserError

__all__ = ["GaudiConfig", "GaudiTrainer", "GaudiTrainingArguments", "UserError", "configure"]
