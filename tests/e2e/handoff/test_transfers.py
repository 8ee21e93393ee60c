"""KV on its way from prefill to decode, when the link or either end fails."""

from testing.traffic import PAGE_SIZE, counting
from tests.e2e.handoff.deployment import DECODE_POOL_TOKENS, PAGE_BYTES, fresh_prompt


def wait_for_a_stalled_load(pair, stall):
    pair.server.wait_for(lambda: stall.num_strikes, "the transfer to stall")
    pair.wait_for_lane("decode", lambda lane: lane["pages_in_use"] and not lane["running"], "await its KV")


def test_a_stalled_transfer_is_given_up_by_decodes_own_deadline(pair):
    with counting(pair.server) as growth, pair.link.fault("stall", after_bytes=3 * PAGE_BYTES):
        pair.complete(fresh_prompt(200))
        pair.server.wait_idle()
    assert growth["decode", "prefilled_tokens"] > 0
    assert "Gave up a KV copy (peer)" in pair.decode.log


def test_the_late_bytes_of_a_cancelled_request_land_nowhere(pair):
    length = DECODE_POOL_TOKENS - 2 * PAGE_SIZE
    with counting(pair.server) as growth:
        with pair.link.fault("stall", after_bytes=3 * PAGE_BYTES) as stall:
            first = pair.begin(fresh_prompt(length), 8)
            wait_for_a_stalled_load(pair, stall)
            first.hang_up()
            second = pair.begin(fresh_prompt(length), 30).read(2)  # it takes every page of the pool
        pair.finish(second)
    assert (growth["decode", "received_tokens"], growth["decode", "prefilled_tokens"]) == (length, 0)

    # The late bytes may have come only after its last token, so those same pages are read again.
    with counting(pair.server) as growth:
        pair.complete(second.prompt)
    assert growth["decode", "received_tokens"] + growth["decode", "prefilled_tokens"] <= PAGE_SIZE


def test_a_long_prompts_pages_leave_before_the_rest_are_computed(pair):
    length = 1900
    with counting(pair.server) as growth:
        with pair.link.fault("stall", after_bytes=PAGE_BYTES) as stall:
            stream = pair.begin(fresh_prompt(length), 8)
            wait_for_a_stalled_load(pair, stall)
            # The first pull asked for what had been computed by then.
            assert pair.server.total("pages_in_use", "decode") * PAGE_SIZE < length / 2
        pair.finish(stream)
    assert (growth["decode", "received_tokens"], growth["decode", "prefilled_tokens"]) == (length, 0)


def assert_kv_is_handed_off(pair):
    with counting(pair.server) as growth:
        pair.complete(fresh_prompt(100))
    assert (growth["decode", "received_tokens"], growth["decode", "prefilled_tokens"]) == (100, 0)


def test_decode_frees_its_pages_when_prefill_dies_and_pulls_from_its_successor(mortal_pair):
    pair = mortal_pair
    with pair.checked(killed=pair.prefill):
        with pair.link.fault("stall", after_bytes=3 * PAGE_BYTES) as stall:
            stream = pair.begin(fresh_prompt(200), 8)
            wait_for_a_stalled_load(pair, stall)
            stream.hang_up()
            pair.kill(pair.prefill)
            pair.server.wait_idle()  # the stall still hides the death from decode
        pair.restart(pair.prefill)
        assert_kv_is_handed_off(pair)


def test_prefill_drops_the_lease_of_a_decode_worker_that_restarts(mortal_pair):
    pair = mortal_pair
    with pair.checked(killed=pair.decode):
        with pair.link.fault("stall", after_bytes=3 * PAGE_BYTES) as stall:
            stream = pair.begin(fresh_prompt(200), 40)
            wait_for_a_stalled_load(pair, stall)
            pair.wait_for_lane("prefill", lambda lane: lane["pages_in_use"] and not lane["running"], "lease")
            pair.kill(pair.decode)
        pair.restart(pair.decode)
        pair.finish(stream)
        assert_kv_is_handed_off(pair)
