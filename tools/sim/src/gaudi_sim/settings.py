"""What the launcher and the user tell a simulated process through the environment."""

import os

CARD_VARIABLE = "GAUDI_SIM_CARD"
REPORTS_VARIABLE = "GAUDI_SIM_REPORTS"


def card() -> str:
    return os.environ.get(CARD_VARIABLE, "gaudi2")


def is_on(variable: str, default: bool = False) -> bool:
    return os.environ.get(variable, str(default)).lower() in ("1", "true")


def asks_for_lazy_mode() -> bool:
    value = os.environ.get("PT_HPU_LAZY_MODE", "0")
    if value not in ("0", "1"):
        raise RuntimeError(f"PT_HPU_LAZY_MODE must be 0 or 1, not {value!r}")
    return value == "1"
