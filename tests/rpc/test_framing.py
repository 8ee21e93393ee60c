"""Sessions between routers and workers carry any amount in small messages."""

import random

import pytest

from kvrelay_protos import worker_pb2 as pb
from kvrelay_rpc.framing import TARGET_MESSAGE_BYTES, GrammarSlots, fragment_response, split_request


def test_a_large_request_is_split_in_the_order_in_which_it_is_applied():
    request = pb.SessionRequest(clear_cache=True, releases=range(300_000), cancels=[3], watch_cache_one_in=2)
    request.purges.add(token_ids=range(200_000))
    for handle in range(9):
        request.starts.add(handle=handle).continuation.sampling.grammar = "x" * 400_000
    pieces, whole = list(split_request(request)), pb.SessionRequest()
    for piece in pieces:
        assert piece.ByteSize() < 1.01 * TARGET_MESSAGE_BYTES
        whole.MergeFrom(piece)
    assert whole == request
    numbers = [field.number for piece in pieces for field, _ in piece.ListFields()]
    assert numbers == sorted(numbers)


def test_small_messages_and_heartbeats_go_as_they_are():
    for request in (pb.SessionRequest(), pb.SessionRequest(cancels=[1])):
        assert list(split_request(request)) == [request]
    assert list(fragment_response(pb.SessionResponse())) == [pb.SessionResponse()]


def test_fragments_add_up_to_their_response():
    response = pb.SessionResponse(cache_reports=[{"tiers": [{"added": range(400_000)}]}])
    fragments = list(fragment_response(response))
    assert [fragment.is_last_fragment for fragment in fragments] == [False, False, False, True]
    assert pb.SessionResponse.FromString(b"".join(each.fragment for each in fragments)) == response


@pytest.mark.parametrize(("num_slots", "most_sent"), [(0, 200), (3, 120), (5, 5)])
def test_every_start_resolves_to_its_own_grammar(num_slots, most_sent):
    slots, stored, num_sent = GrammarSlots(num_slots), {}, 0
    for grammar in random.Random(0).choices("abcde", k=200):
        slots.attach(start := pb.Start(), grammar)
        if start.continuation.sampling.HasField("grammar"):
            stored[start.grammar_slot] = start.continuation.sampling.grammar
            num_sent += 1
        assert start.grammar_slot <= num_slots
        assert stored[start.grammar_slot] == grammar
    assert num_sent <= most_sent
