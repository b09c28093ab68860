"""NumPy and the table libraries that must match it."""

import sys

import pytest

from gaudi_core.common.versions import package_versions, version_problems
from tests.pictures import write_cifar


@pytest.mark.model
def test_a_parquet_data_set_is_read_with_the_installed_numpy(classify_images, images, tmp_path):
    assert list(version_problems()) == []
    flags = ["--dataset_name", write_cifar(tmp_path / "cifar", images), "--image_column_name=img", "--do_train"]
    output = classify_images(*flags, "--max_steps=1", data=False)
    assert output.results["train_samples"] == 24
    assert {"numpy", "pyarrow"} <= output.run["versions"].keys()


@pytest.mark.parametrize("flag", ["--dataset_name", "--train_file"])
def test_a_pyarrow_that_refuses_this_numpy_is_explained(lora, tmp_path, monkeypatch, capsys, flag):
    (tmp_path / "pyarrow.py").write_text("raise ImportError('pyarrow requires NumPy 9.0 or newer')")
    (tmp_path / "rows.parquet").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "pyarrow", raising=False)
    lora("--do_train", flag, tmp_path / "rows.parquet", data=False, code=2)
    (problem,) = version_problems()
    assert problem in capsys.readouterr().err
    assert "requires NumPy 9.0" in problem
    assert problem.endswith(f"pip install --upgrade 'pyarrow<26' numpy=={package_versions()['numpy']}")
