import pytest

from kvrelay_core.suffix.answers import MAX_SCOPE_TOKENS, MAX_TOKENS, RecentAnswers


@pytest.mark.parametrize("size", [1000, 2 * MAX_SCOPE_TOKENS])
def test_a_busy_scope_loses_its_own_oldest_answers_only(size):
    answers = RecentAnswers()
    answers.add(b"quiet", "kept")
    for text in ["first", *["x" * size] * (2 * MAX_TOKENS // size), "last"]:
        answers.add(b"busy", text)
        assert sum(map(len, answers.of(b"busy"))) <= MAX_SCOPE_TOKENS
    held = "".join(answers.of(b"busy"))
    assert ("first" in held, "last" in held) == (False, True)
    assert "kept" in answers.of(b"quiet")[0]


def test_many_scopes_push_out_the_one_that_answered_longest_ago():
    answers, scopes = RecentAnswers(), [b"%d" % index for index in range(MAX_TOKENS // 1000)]
    for scope in scopes:
        answers.add(scope, "x" * 2000)
    assert MAX_TOKENS / 2 < sum(len(text) for scope in scopes for text in answers.of(scope)) <= MAX_TOKENS
    assert (len(answers.of(scopes[0])), len(answers.of(scopes[-1]))) == (0, 1)
