"""The splits that a recipe's flags name."""

from gaudi_audio.arguments import RecipeArguments
from gaudi_audio.decoding import EXTENSIONS
from gaudi_core.console import notice
from gaudi_core.data.media import MediaReader
from gaudi_core.data.rows import Column, Layout, Split
from gaudi_core.data.sources import Purpose, read_split

_AUDIO_COLUMNS = ("audio", "file_name", "file", "path", "filename", "audio_path", "audio_filepath", "file_path", "wav")


def read_splits(args: RecipeArguments, target: Column, has_classes: bool = True) -> dict[Purpose, Split]:
    """Only those that the run uses."""
    media = Column.named(args.audio_column_name, _AUDIO_COLUMNS, "--audio_column_name")
    reader = MediaReader(Layout("audio file", EXTENSIONS, media, target, has_classes), args.cache_dir)
    if not args.do_eval and (args.validation_dir or args.validation_file):
        notice("The validation data is not used without --do_eval.")
    wanted: dict[Purpose, bool] = {"train": args.do_train, "eval": args.do_eval}
    return {each: read_split(each, args, reader, args.cache_dir, args.token) for each in wanted if wanted[each]}
