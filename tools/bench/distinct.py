"""`python -m bench.distinct FILE -m MODULE ...` runs a command, but leaves out each update whose shapes have run.

The simulator is slow at real sizes, and a static step's counts follow from its shapes. `FILE` gets, for each update,
the index of the one that ran in its place.
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any

import gaudi_core


def main(file: str, _: str, module: str, *words: str) -> None:
    sys.argv = [module, *words]
    gaudi_core.configure()
    from gaudi_core.runtime.parcel import Parcel
    from gaudi_core.training.step import Step

    ran: list[str] = []
    stand_ins, run = [], Step.update

    def update(step: Step, update: Any) -> None:
        form = (
            repr([Parcel(batch.inputs).form() for batch in update.batches]) if ran else "the first, with the start-up"
        )
        if form not in ran:
            ran.append(form)
            run(step, update)
        stand_ins.append(ran.index(form))
        Path(file).write_text(json.dumps(stand_ins))

    Step.update = update  # type: ignore[assignment]
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
