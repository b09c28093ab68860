import importlib
from importlib import metadata

import pytest
from packaging.requirements import Requirement

import gaudi_core
from gaudi_vision.cli import COMMANDS
from tests import public_api
from tests.public_api import ROOT, SOURCES, TASK_PACKAGES, breaks, entries, recorded


@pytest.mark.parametrize("package", SOURCES)
def test_nothing_public_is_gone_and_all_is_recorded(package):
    assert breaks(recorded(package), entries(package)) == []
    assert entries(package, promised_only=True).items() <= recorded(package).items(), "run `make api`"


def test_a_lost_name_method_or_command_shows(monkeypatch):
    monkeypatch.setattr(gaudi_core, "__all__", [name for name in gaudi_core.__all__ if name != "configure"])
    monkeypatch.delattr(gaudi_core.GaudiTrainer, "train")
    monkeypatch.delitem(COMMANDS, "demo")
    assert breaks(recorded("gaudi_core"), entries("gaudi_core")) == [
        "gaudi_core.GaudiSeq2SeqTrainer.train",
        "gaudi_core.GaudiTrainer.train",
        "gaudi_core.configure",
    ]
    assert "gaudi-vision demo --bf16" in breaks(recorded("gaudi_vision"), entries("gaudi_vision"))


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, c=2, d=3, **more: 0, True),
        (lambda b=1, a=0, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
    ],
)
def test_a_signature_may_only_grow(new, fits):
    assert public_api.accepts_every_call(["a", "b=", "*", "c="], public_api.parameters(new)) == fits


@pytest.mark.parametrize("package", TASK_PACKAGES)
def test_a_task_package_uses_only_public_names_of_core(package):
    ours = {(module, name) for module, name in public_api.imports(package) if module.startswith("gaudi_")}
    foreign = {(module, name) for module, name in ours if not module.startswith(package)}
    assert {module.partition(".")[0] for module, _ in foreign} == {"gaudi_core"}
    assert [each for each in foreign if each[1] not in vars(importlib.import_module(each[0])).get("__all__", ())] == []


def test_the_oldest_versions_that_are_tested_are_the_declared_ones():
    makefile = (ROOT / "Makefile").read_text()
    for package, library in (("gaudi-core", "transformers"), ("gaudi-llm", "peft")):
        (need,) = (each for each in map(Requirement, metadata.requires(package)) if each.name == library)
        (floor,) = (each.version for each in need.specifier if each.operator == ">=")
        assert f"{library}=={floor}.0" in makefile
