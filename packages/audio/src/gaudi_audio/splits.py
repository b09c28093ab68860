"""The splits that a recipe's flags name."""

from collections.abc import Mapping, Sized

from gaudi_audio.arguments import RecipeArguments
from gaudi_audio.decoding import EXTENSIONS
from gaudi_core.console import notice
from gaudi_core.data.rows import Column, Layout, Split
from gaudi_core.data.sources import Purpose, read_split
from gaudi_core.errors import UserError

_AUDIO_COLUMNS = ("audio", "file_name", "file", "path", "filename", "audio_path", "audio_filepath", "file_path", "wav")


def read_splits(args: RecipeArguments, target: Column, has_classes: bool = True) -> dict[Purpose, Split]:
    """Only those that the run uses."""
    media = Column.named(args.audio_column_name, _AUDIO_COLUMNS, "--audio_column_name")
    layout = Layout("audio file", EXTENSIONS, media, target, has_classes)
    if not args.do_eval and (args.validation_dir or args.validation_file):
        notice("The validation data is not used without --do_eval.")
    wanted: dict[Purpose, bool] = {"train": args.do_train, "eval": args.do_eval}
    return {each: read_split(each, args, layout, args.cache_dir, args.token) for each in wanted if wanted[each]}


def require_rows(usable: Mapping[Purpose, Sized]) -> None:
    for purpose, rows in usable.items():
        if not len(rows):
            raise UserError(f"No {purpose} row is left. Mend the rows above, or the limits that left them out.")
