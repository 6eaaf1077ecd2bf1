from jaxctrl.experiments.demo import main


def test_the_demo_prints_a_table_and_saves_a_plot_without_overwriting(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "regret.png").write_text("mine")
    main(["--steps", "400", "--seeds", "2"])
    rows = {
        line[:16].strip(): line.split()[-1] for line in capsys.readouterr().out.splitlines()[3:7]
    }
    assert float(rows["sinusoid"]) < 0.5 < float(rows["white noise"]) < 1.1
    assert (tmp_path / "regret.png").read_text() == "mine"
    assert (tmp_path / "regret-2.png").read_bytes().startswith(b"\x89PNG")
