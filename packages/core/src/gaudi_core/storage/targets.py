"""The names by which flags and PEFT choose a model's layers."""

from collections.abc import Iterable, Sequence

from gaudi_core.common.errors import UserError, listing, suggestion

__all__ = [
    "ALL_LINEAR",
    "KEYS",
    "QUERIES",
    "VALUES",
    "check_names",
    "leaf",
    "lies_in",
    "matching",
    "shortest",
    "split_names",
]

ALL_LINEAR = "all-linear"
# The words in a projection's name that say what it computes.
VALUES = {"v", "wv", "value", "kv", "qkv", "wqkv"}
QUERIES, KEYS = {"q", "wq", "query"}, {"k", "wk", "key"}


def check_names(names: Sequence[str], known: Sequence[str], flag: str, hint: str = "", among: str = "") -> None:
    """PEFT says nothing of a misspelt name as long as another one matches."""
    leaves = sorted({leaf(name) for name in known if not leaf(name).isdigit()})
    for name in names:
        if not matching([name], known):
            raise UserError(
                f"--{flag} names {name!r}, which is no {among or 'layer of this model'}.{suggestion(name, leaves)} "
                f"It takes {listing(leaves, 20)}{hint}."
            )


def split_names(items: Sequence[str] | None) -> list[str]:
    return [name for item in items or () for name in item.replace(",", " ").split()]


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def lies_in(name: str, owners: Iterable[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{owner}." for owner in owners))


def matching(names: Iterable[str], among: Iterable[str]) -> list[str]:
    """As in PEFT, a name stands for each module whose path ends with it."""
    endings = tuple(f".{name}" for name in names)
    return [path for path in among if f".{path}".endswith(endings)]


def shortest(paths: list[str], among: Iterable[str]) -> list[str]:
    """Their last parts, if those stand for no other module."""
    leaves = sorted(set(map(leaf, paths)))
    return leaves if set(matching(leaves, among)) == set(paths) else paths
