"""Lists and messages stay short, and say what they leave out."""

import pickle

import pytest

from tvmops.core.errors import BadValue, suggestion
from tvmops.core.wording import first_errors, listed, listed_names


def test_a_list_counts_what_it_leaves_out():
    assert listed("abc") == "a, b, c"
    assert listed("abcde", most=4) == "a, b and 3 more"
    assert listed_names([]) == "none"
    assert listed(["x" * 500, "y"]).endswith("xx and 1 more")


def test_a_long_error_keeps_its_cause_its_way_out_and_its_arguments():
    text = f"the cause: {'word ' * 1000}; the way out"
    error = pickle.loads(pickle.dumps(BadValue(text)))
    assert len(str(error)) <= 600 and error.args == (text,)
    assert str(error).startswith("the cause") and str(error).endswith("the way out")


def test_a_short_error_keeps_a_long_path_whole():
    assert str(BadValue(text := f"{'/folder' * 40}: it is empty")) == text


def test_a_suggestion_ignores_case_and_keeps_the_spelling():
    assert suggestion("logit", ["LOGITS", "mask"]) == "; did you mean 'LOGITS'?"


def test_a_compilers_log_is_cut_to_its_first_errors():
    log = "k.cu(1): warning: unused\n" + "".join(f"k.cu({n}): error: bad\n ^\n" for n in range(99))
    assert first_errors(log).splitlines() == [f"k.cu({n}): error: bad" for n in range(3)]


@pytest.mark.parametrize(
    "cause",
    [
        "ld: cannot find -lnothing: No such file or directory",
        "a.c:(.text+0x5): undefined reference to `f'",
        "ld: unknown option: --nothing",
        "ld: unrecognized option '--nothing'",
    ],
)
def test_a_linkers_cause_is_kept(cause):
    summary = "collect2: error: ld returned 1 exit status"
    assert first_errors(f"a.c:1: warning: unused\n{cause}\n{summary}") == f"{cause}\n{summary}"
