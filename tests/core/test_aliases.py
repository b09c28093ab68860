import importlib
import pickle

import pytest

import gaudi_core
from gaudi_core.aliases import ALIASES


@pytest.mark.parametrize(("old", "new"), ALIASES.items())
def test_an_old_path_gives_the_very_objects_of_the_new(old, new):
    (old_module, _, old_name), (new_module, _, new_name) = old.partition(":"), new.partition(":")
    served, source = (importlib.import_module(f"gaudi_core.{name}") for name in (old_module, new_module))
    pairs = [(old_name, new_name)] if old_name else [(name, name) for name in source.__all__]
    assert pairs
    assert all(getattr(served, there) is getattr(source, here) for there, here in pairs)


@pytest.mark.parametrize("path", ["state TrainerState", "shapes ShapePlan", "distributed.world World", "task Visit"])
def test_old_pickles_find_their_classes(path):
    module, name = path.split()
    assert isinstance(pickle.loads(f"cgaudi_core.{module}\n{name}\n.".encode()), type)


def test_an_old_module_is_an_attribute_of_the_package(monkeypatch):
    monkeypatch.delitem(vars(gaudi_core), "errors", raising=False)
    assert gaudi_core.errors.UserError is gaudi_core.UserError


def test_a_path_that_never_existed_is_still_missing():
    assert not hasattr(gaudi_core, "nowhere")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("gaudi_core.distributed.nowhere")
