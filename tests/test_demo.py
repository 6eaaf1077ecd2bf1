from jaxctrl.experiments.demo import main


def test_the_demo_prints_a_table_and_saves_a_plot_without_overwriting(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "regret.png").write_text("mine")
    main(["--steps", "400", "--seeds", "2"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "+-" in line]
    white, sinusoid = (float(rows[row + 1][-6]) / float(rows[row][-6]) for row in (0, 2))
    assert rows[2][0] == "sinusoid" and sinusoid < 0.5 < white < 1.1
    assert (tmp_path / "regret.png").read_text() == "mine"
    assert (tmp_path / "regret-2.png").read_bytes().startswith(b"\x89PNG")
