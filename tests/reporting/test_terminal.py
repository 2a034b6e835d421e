import unicodedata

from lm_eval_tcr.reporting.terminal import console, printable


def test_control_codes_are_spelled_out():
    assert printable("a\x1b[2Jb\rc\x9b\u202e\ud800") == "a\\x1b[2Jb\\rc\\x9b\\u202e\\ud800"


def test_ordinary_text_is_unchanged():
    text = "[bold]3 \u00d7 4[/] \\boxed{12}\n\tna\u00efve \u4e09"
    assert printable(text) == text
    assert printable("a\r\nb") == "a\nb"


def test_no_control_code_gets_through():
    shown = printable("".join(map(chr, range(0x10000))))
    assert {c for c in shown if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp")} == {"\n", "\t"}


def test_the_console_reads_no_markup(capsys):
    console().print("[red]x[/blue] :smile:")
    assert capsys.readouterr().out == "[red]x[/blue] :smile:\n"
