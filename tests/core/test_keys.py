"""A key names the model, the tenant and exactly the tokens behind a page."""

from kvrelay_core.kv_cache.keys import KEY_BYTES, KeyChain, is_snapshot, root_key, snapshot_key


def keys(token_ids, fingerprint="model", salt=""):
    return KeyChain(root_key(fingerprint, salt), token_ids, 4).covering(len(token_ids))


def test_a_key_depends_on_every_earlier_token_and_on_no_later_one():
    original = keys(list(range(10)))
    for position in range(10):
        changed = keys([99 if index == position else index for index in range(10)])
        assert [a == b for a, b in zip(original, changed, strict=True)] == [
            page < position // 4 for page in range(3)
        ]


def test_a_partial_page_is_not_one_padded_with_token_zero():
    assert len({keys([7] + [0] * count)[-1] for count in range(9)}) == 9


def test_no_salt_can_pose_as_another_model():
    assert keys([1], "ab", "c") != keys([1], "a", "bc")


def test_a_snapshot_has_a_key_of_its_own():
    (page,) = keys([1])
    assert (is_snapshot(page), is_snapshot(snapshot_key(page))) == (False, True)
    assert len(page) == len(snapshot_key(page)) == KEY_BYTES
