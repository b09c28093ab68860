"""Prints the precision that our commands really run in on a device, given the one that is asked for."""

import sys

from gaudi_core.config.arguments import DeviceArguments
from gaudi_core.runtime.start import start_runtime

if __name__ == "__main__":
    print(start_runtime(DeviceArguments(device=sys.argv[1], bf16=sys.argv[2] == "bf16")).precision)  # type: ignore[arg-type]
