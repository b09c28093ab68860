"""Write a Swin-T with random weights to the folder given. Its speed does not depend on them."""

import json
import sys
from pathlib import Path

import transformers

if __name__ == "__main__":
    transformers.set_seed(0)
    transformers.SwinForImageClassification(transformers.SwinConfig()).save_pretrained(sys.argv[1])
    processor = {"image_processor_type": "ViTImageProcessor", "size": 224, "resample": 3}
    Path(sys.argv[1], "preprocessor_config.json").write_text(json.dumps(processor))
