import pytest

from benchmarks import __main__ as runner


def test_the_runner_logs_the_hardware_and_outlives_a_failure(tmp_path, monkeypatch):
    (folder := tmp_path / "benchmarks").mkdir()
    for name, source in {"__init__": "", "bad": "1 / 0", "good": "print(42)", "other": ""}.items():
        (folder / f"{name}.py").write_text(source)
    (folder / "shared.py").write_text("def machine(): return 'an abacus'")
    monkeypatch.setattr(runner, "FOLDER", folder)
    monkeypatch.chdir(tmp_path)
    assert runner.main(["bad", "good"]) == 1
    log = (tmp_path / "benchmarks.log").read_text()
    assert all(part in log for part in ("an abacus", "ZeroDivision", "## good\n42", "Failed: bad."))
    assert "other" not in log
    with pytest.raises(SystemExit):
        runner.main(["shared"])
