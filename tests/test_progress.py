import pytest

from rl_train_slime import progress


@pytest.mark.parametrize(("total", "start"), [(3, "1 of 3 rows, "), (None, "1 rows, ")])
def test_a_log_gets_a_line_once_one_is_due(monkeypatch, capsys, total, start):
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0)
    with progress.progress(total) as advance:
        advance()
    shown = capsys.readouterr()
    assert (shown.out, shown.err[: len(start)]) == ("", start)
