import random

from kvrelay_core.suffix.search import END, MAX_MATCH, MIN_MATCH, as_text, longest_match


def by_brute_force(suffix, texts):
    places = [
        (length, -order, end)
        for order, text in enumerate(texts)
        for end, follower in enumerate(text)
        for length in range(MIN_MATCH, len(suffix) + 1)
        if follower != END and text[:end].endswith(suffix[-length:])
    ]
    if not places:
        return None
    length, order, end = max(places)
    return texts[-order], end, length


def test_the_longest_match_that_goes_on_wins_and_then_the_latest():
    rng, num_found = random.Random(0), 0
    for _ in range(400):
        texts = ["".join(rng.choices("ab" + END, (9, 5, 1), k=rng.randrange(40))) for _ in range(3)]
        suffix = "".join(rng.choices("ab", (9, 5), k=rng.randint(1, MAX_MATCH)))
        assert longest_match(suffix, texts) == by_brute_force(suffix, texts)
        num_found += longest_match(suffix, texts) is not None
    assert 100 < num_found < 400


def test_every_token_id_is_one_character():
    token_ids = [0, 0xFEFF, 0xD800, 0xDC00, 0xFFFE, 262_143, 0]  # a byte order mark, and a surrogate pair
    assert list(map(ord, as_text(token_ids))) == token_ids
