"""Fine-tune Hugging Face models on Intel Gaudi. Importing this package does not import torch."""

from gaudi_core import aliases
from gaudi_core.api import attention_name
from gaudi_core.api.arguments import GaudiTrainingArguments
from gaudi_core.api.seq2seq import GaudiSeq2SeqTrainer, GaudiSeq2SeqTrainingArguments
from gaudi_core.api.trainer import GaudiTrainer
from gaudi_core.common.errors import UserError
from gaudi_core.config.environment import configure
from gaudi_core.config.gaudi_config import GaudiConfig

__all__ = [
    "GaudiConfig",
    "GaudiSeq2SeqTrainer",
    "GaudiSeq2SeqTrainingArguments",
    "GaudiTrainer",
    "GaudiTrainingArguments",
    "UserError",
    "configure",
]

aliases.install()
attention_name.register_attention()
__getattr__ = aliases.old_module
