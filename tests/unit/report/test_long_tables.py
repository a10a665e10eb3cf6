from orchestrator.cli import output


def test_a_long_table_with_intervals_is_laid_out_without_rich(capsys, monkeypatch):
    monkeypatch.delattr(output, "console")
    output.table("", ["energy J", "°C"], [["14.4 ±0.41", 60]] * output.LONG_TABLE_ROWS)
    assert capsys.readouterr().out.splitlines()[:2] == ["energy J    °C", "14.4 ±0.41  60"]


def test_wide_letters_keep_their_columns(capsys):
    output.table("", ["name", "n"], [["訓練用", 1]] * output.LONG_TABLE_ROWS)
    assert capsys.readouterr().out.splitlines()[:2] == ["name    n", "訓練用  1"]
