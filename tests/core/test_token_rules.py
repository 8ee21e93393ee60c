import random

import pytest

from kvrelay_core.request import SamplingParams, ThinkingBudget
from kvrelay_core.token_rules import TokenRules

TEXTS = [b"word", b"\n", b"<think>", b"</", b"think", b">", b".</", b">\n", b"<"]
WORD, BLANK, START, CLOSE, THINK, ANGLE, DOT_CLOSE, ANGLE_BLANK, OPEN = range(len(TEXTS))


def budgeted(num_tokens, start_tag=b"<think>"):
    spellings = tuple(enumerate(TEXTS))[1:]
    budget = ThinkingBudget(num_tokens, start_tag, b"</think>", (CLOSE, THINK, ANGLE), spellings)
    return SamplingParams(99, thinking_budget=budget)


def rule_after(params, emitted):
    rules = TokenRules(params)
    rules.extend(emitted)
    return next(rules.upcoming(()))


@pytest.mark.parametrize(
    ("emitted", "forced"),
    [
        ([START, WORD, WORD, WORD], None),
        ([START, WORD, WORD, WORD, WORD], CLOSE),
        ([BLANK, OPEN, THINK, ANGLE_BLANK, WORD, WORD, WORD, WORD], CLOSE),
        ([START, WORD, WORD, WORD, WORD, CLOSE], THINK),
        ([START, WORD, WORD, WORD, WORD, WORD], CLOSE),  # a grammar made it wait
        ([START, WORD, WORD, WORD, WORD, CLOSE, THINK, ANGLE], None),
        ([START, DOT_CLOSE, THINK, ANGLE_BLANK, WORD, WORD], None),  # the model's own spelling
        ([WORD, START, WORD, WORD, WORD, WORD], None),  # an answer that only mentions the tag
    ],
)
def test_the_end_tag_is_forced_only_in_reasoning_that_has_spent_its_budget(emitted, forced):
    assert rule_after(budgeted(4), emitted).forced == forced


def test_a_budget_that_is_out_of_reach_or_over_restricts_nothing():
    rules = TokenRules(budgeted(4, start_tag=b""))
    assert (rules.may_apply_at(3), rules.may_apply_at(4)) == (False, True)
    rules.extend([CLOSE, THINK, ANGLE])
    assert not rules.may_apply_at(4)


def test_a_token_is_banned_exactly_where_it_would_complete_a_word():
    rng = random.Random(0)
    for _ in range(300):
        words = tuple(tuple(rng.choices(range(3), k=rng.randint(2, 4))) for _ in range(4))
        emitted = rng.choices(range(3), k=rng.randint(0, 6))
        expected = {t for t in range(3) for word in words if (*emitted, t)[-len(word) :] == word}
        assert set(rule_after(SamplingParams(99, bad_words=words), emitted).banned) == expected


def test_the_rule_after_a_draft_is_the_rule_after_that_token():
    rng = random.Random(0)
    for _ in range(300):
        params = SamplingParams(
            99, bad_words=((0, 3, 4), (3, 0)), thinking_budget=budgeted(2).thinking_budget
        )
        emitted, drafts = [START][: rng.randint(0, 1)], rng.choices([WORD, START, CLOSE, THINK, ANGLE], k=6)
        rules = TokenRules(params)
        rules.extend(emitted)
        assert list(rules.upcoming(drafts)) == [rule_after(params, emitted + drafts[:n]) for n in range(7)]
