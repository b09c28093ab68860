"""Every edit that optimum-habana's example scripts need."""

import re

# Patterns, and what replaces them.
IMPORTS = {r"from optimum\.habana\b": "from gaudi_core"}
REMOVED_FROM_TRANSFORMERS = {
    r", send_example_telemetry\b": "",
    r"(?m)^ +send_example_telemetry\(.*\n": "",
    r"(?m)^(from transformers.utils import .*), is_offline_mode$": r"\1\nfrom huggingface_hub import is_offline_mode",
    r"\bconfig\.tokenizer_class\b": 'getattr(config, "tokenizer_class", None)',
}


def migrated(source):
    for pattern, replacement in (IMPORTS | REMOVED_FROM_TRANSFORMERS).items():
        source = re.sub(pattern, replacement, source)
    return source
