from nvtop_py.widgets.base.text import bar, joined, selected_row, sentence, sparkline, whole_parts, wrapped
from tests.support.screens import text_of


def test_a_title_loses_whole_parts_and_only_its_first_is_ever_cut():
    title = joined(["GPUs", "host CPU 22%", "RAM 96.0 GiB"])
    cut = [text_of([whole_parts(title, width)]) for width in (34, 33, 18, 3)]
    assert cut == ["GPUs · host CPU 22% · RAM 96.0 GiB", "GPUs · host CPU 22%", "GPUs", "GP…"]


def test_a_number_is_not_parted_from_its_unit():
    assert text_of(wrapped("idle links (watched 70 s).", 23)) == "idle links (watched\n70 s)."
    assert text_of(wrapped("one 70 sockets", 8)) == "one 70\nsockets"


def test_a_selected_row_keeps_the_colour_of_its_bar():
    row = [("3", "warning"), (" ", "plain"), *bar(0.5, 4, "work"), ("95%", "plain")]
    assert [role for _, role in selected_row(row)] == ["selected", "selected", "work", "border", "selected"]


def test_full_sparklines_in_neighbouring_rows_do_not_touch():
    assert text_of([sparkline([0, 0.5, 1, 7], 4)]) == "▁▄▇▇"


def test_a_clause_becomes_a_sentence_but_a_programs_name_keeps_its_case():
    assert [sentence(clause) for clause in ("no kernel ran", "train.py has no probe.")] == [
        "No kernel ran.",
        "train.py has no probe.",
    ]
