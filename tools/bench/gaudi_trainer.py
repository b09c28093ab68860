"""Our side of a job that has no command: the peer's model and rows through `GaudiTrainer`."""

import json
import sys

import gaudi_core
from bench.jobs import Job


def main(job: Job, device: str, precision: str, output_dir: str) -> None:
    gaudi_core.configure()
    import transformers

    from bench.stock_core import trainer_parts

    transformers.set_seed(42)
    args = gaudi_core.GaudiTrainingArguments(output_dir, device=device, bf16=precision == "bf16", **job.trainer_flags())
    trainer = gaudi_core.GaudiTrainer(args=args, **trainer_parts(job, precision))
    trainer.save_metrics("train", trainer.train().metrics)
    trainer.save_metrics("eval", trainer.evaluate())
    trainer.save_model()


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])), *sys.argv[2:])
