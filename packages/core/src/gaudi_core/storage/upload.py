"""Publishing an output folder on the Hugging Face Hub. Nothing here imports torch."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import UserError, first_line, listing
from gaudi_core.config.arguments import HubArguments
from gaudi_core.config.flags import REQUIRED, flag
from gaudi_core.storage.output import CARD_NAMES, holds_model, locked

PREPROCESSING_NAMES = """preprocessor_config.json processor_config.json normalizer.json
tokenizer.json tokenizer.model tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json vocab.txt
merges.txt spiece.model spm.model sentencepiece.bpe.model chat_template.jinja additional_chat_templates/*.jinja
tokenization_*.py feature_extraction_*.py image_processing_*.py"""
# Named one by one, because the folder may also hold a user's own files, and tables that quote the data.
_UPLOADED = f"""model.safetensors model-*.safetensors model.safetensors.index.json adapter_model.safetensors config.json
adapter.*.safetensors other_weights.safetensors adapter_config.json model_config.json generation_config.json
gaudi_config.json configuration_*.py modeling_*.py prompt_form.json {PREPROCESSING_NAMES}
run.json trainer_state.json train_results.json eval_results.json test_results.json all_results.json"""


@dataclass(kw_only=True)
class PushArguments(HubArguments):
    """What to upload."""

    output_dir: str = flag(REQUIRED, "the output folder of a finished run")


class HubRepository:
    """A model repository, which is made at once, so that a wrong name or token shows before any training."""

    def __init__(self, args: HubArguments, output_dir: Path) -> None:
        from huggingface_hub import HfApi

        self._api = HfApi(token=args.hub_token or getattr(args, "token", None))
        name = args.hub_model_id or output_dir.resolve().name
        with _explained(f"Cannot open {name} on the Hub", "Check --hub_model_id, the network and `hf auth login`."):
            self._repository = self._api.create_repo(name, private=args.hub_private_repo or None, exist_ok=True)
            is_exposed = args.hub_private_repo and not self._api.model_info(self._repository.repo_id).private
        if is_exposed:
            raise UserError(f"{name} exists and is public, despite --hub_private_repo. Choose another --hub_model_id.")

    def upload(self, folder: Path, message: str | None = None) -> str:
        """In one commit, so that the repository gets all of the model or none. Returns the commit's address."""
        from huggingface_hub import CommitOperationAdd

        name = self._repository.repo_id
        paths = sorted({path for pattern in _UPLOADED.split() for path in folder.glob(pattern)})
        files = {path: path.relative_to(folder).as_posix() for path in paths}
        for card in [folder / each for each in CARD_NAMES if (folder / each).is_file()][-1:]:
            files[card] = CARD_NAMES[0]
        if left := sorted(path.name for path in folder.glob("[!.]*") if path.is_file() and path not in files):
            notice(f"Not uploaded: {listing(left)}.")
        retry = shlex.join(["gaudi-core", "push", "--output_dir", str(folder), "--hub_model_id", name])
        with _explained(f"The upload to {name} failed", f"All is saved in {folder}. To try again, run: {retry}"):
            additions = [CommitOperationAdd(place, path) for path, place in files.items()]
            commit = self._api.create_commit(name, additions, commit_message=message or "Upload the fine-tuned model")
        say(f"Uploaded to {self._repository}")
        return str(commit)


@contextmanager
def _explained(what: str, cure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client, its HTTP library and its storage back end each have kinds of their own
        cause = getattr(error, "server_message", None) or first_line(error)
        raise UserError(f"{what}: {cause.rstrip('.')}.\n{cure}") from error


def push(args: PushArguments) -> None:
    folder = Path(args.output_dir)
    if not holds_model(folder):
        raise UserError(f"{folder} holds no model. Give the --output_dir of a finished run.")
    with locked(folder):
        HubRepository(args, folder).upload(folder)
