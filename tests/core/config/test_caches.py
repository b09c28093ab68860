"""What the compilers make is kept in the user's cache folder, unless they have chosen another."""

import os
import tempfile

import pytest

from gaudi_core.config import caches

RECIPES, INDUCTOR = "PT_HPU_RECIPE_CACHE_CONFIG", "TORCHINDUCTOR_CACHE_DIR"


@pytest.fixture
def keep(monkeypatch, tmp_path):
    def run(**variables):
        monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)} | variables)
        caches.keep_recipes()
        caches.keep_compiled_code()
        return os.environ

    return run


def test_both_go_to_the_cache_folder(keep, tmp_path):
    found = keep(**{INDUCTOR: f"{tempfile.gettempdir()}/torchinductor_someone"})
    folder, clears, megabytes = found[RECIPES].split(",")
    assert (folder.startswith(f"{tmp_path}/gaudi-core/recipes/"), clears, megabytes) == (True, "false", "8192")
    assert found[INDUCTOR] == f"{tmp_path}/gaudi-core/torch"


@pytest.mark.parametrize("own", [{RECIPES: "mine,true,1"}, {RECIPES: ""}, {"PT_RECIPE_CACHE_PATH": "mine"}])
def test_a_users_own_setting_stays(keep, tmp_path, own):
    own = own | {INDUCTOR: "/mine"}
    assert keep(**own) == own | {"XDG_CACHE_HOME": str(tmp_path)}
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a,b", "file"])
def test_a_folder_that_cannot_serve_is_announced(keep, tmp_path, capsys, name):
    (tmp_path / "file").touch()
    assert RECIPES not in keep(XDG_CACHE_HOME=str(tmp_path / name))
    assert f"Set {RECIPES}." in capsys.readouterr().err


def test_past_the_limit_the_oldest_code_goes_but_not_todays(keep, tmp_path, monkeypatch):
    (folder := tmp_path / "gaudi-core" / "torch").mkdir(parents=True)
    for name, time in {"old": 1, "newer": 2, "new": None}.items():
        (folder / name).write_bytes(bytes(2**20))
        os.utime(folder / name, time and (time, time))
    for limit, left in ((2, {"newer", "new"}), (0, {"new"})):
        monkeypatch.setattr(caches, "_MOST_MB", limit)
        keep()
        assert {path.name for path in folder.iterdir()} == left
