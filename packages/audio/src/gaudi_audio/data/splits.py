"""The splits that a recipe's flags name."""

from gaudi_audio.arguments import RecipeArguments
from gaudi_audio.data.decoding import EXTENSIONS
from gaudi_core.config.labels import LabelArguments
from gaudi_core.data.media import MediaReader
from gaudi_core.data.rows import Column, Layout, Split
from gaudi_core.data.splits import Purpose, read_splits

_AUDIO_COLUMNS = ("audio", "file_name", "file", "path", "filename", "audio_path", "audio_filepath", "file_path", "wav")


def audio_column(name: str | None) -> Column:
    return Column.named(name, _AUDIO_COLUMNS, "--audio_column_name")


def read_audio_splits(args: RecipeArguments, target: Column, has_classes: bool = True) -> dict[Purpose, Split]:
    """Only those that the run uses."""
    media = audio_column(args.audio_column_name)
    labels = args if isinstance(args, LabelArguments) else None
    layout = Layout("audio file", EXTENSIONS, media, target, has_classes, labels, has_segments=args.segments)
    return read_splits(args, MediaReader(layout, args.cache_dir))
