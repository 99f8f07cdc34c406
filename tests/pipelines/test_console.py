import sys
import unicodedata

from hf_diffusion_lm.pipelines.console import print_on_main_process, replace_control_characters


def test_replace_control_characters_removes_all_but_tab_and_line_feed():
    text = replace_control_characters("".join(map(chr, range(sys.maxunicode + 1))))
    assert {character for character in text if unicodedata.category(character) in ("Cc", "Cs")} == {"\t", "\n"}


def test_print_on_main_process_keeps_printable_text(capsys):
    print_on_main_process("café 👩\u200d🔬\r\n\tb", "\x1b]0;title\x07\u202e")
    assert capsys.readouterr().out == "café 👩\u200d🔬\n\tb\n\ufffd]0;title\ufffd\ufffd\n"
