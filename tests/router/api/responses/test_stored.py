"""Stored and background responses, on each kind of store, and when a store or a router fails."""

import asyncio
import contextlib
import re
import signal
import sqlite3
from types import SimpleNamespace

import openai
import pytest
import redis

from kvrelay_router.api.responses import writer
from kvrelay_router.errors import RequestError
from kvrelay_router.response_store import store
from kvrelay_router.tenants import Tenant
from testing import REPOSITORY
from testing.servers import wait_until
from testing.valkey import PASSWORD, Valkey
from tests.router.api.responses.rig import check_whole, client_of, ended, text_of, until_text
from tests.router.harness import MODEL, Router

TEXT = "A request outlives every worker that serves it, and its router too."
needs_valkey = pytest.mark.needs("valkey-server")


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey")) as valkey:
        yield valkey


def on(valkey):
    return {"response_store": valkey.url, "response_store_password": PASSWORD}


@pytest.fixture(scope="module", params=["memory", pytest.param("valkey", marks=needs_valkey)])
def shared_router(request, folder):
    options = on(request.getfixturevalue("valkey")) if request.param == "valkey" else {}
    with Router(folder, api_keys=("ours", "theirs"), **options) as router:
        yield router


@pytest.fixture
def client(router):
    router.say(TEXT)
    with client_of(router, "ours") as client:
        yield client


@contextlib.contextmanager
def started(folder, **options):
    with Router(folder, **options) as router, client_of(router) as client:
        router.say(TEXT)
        yield router, client


def create(client, input="Hi", **fields):
    return client.responses.create(model=MODEL, input=input, **fields)


def test_a_chain_is_the_whole_conversation_until_a_part_is_deleted(router, client):
    router.say("A")
    first = last = create(client, "0", instructions="Only now.")
    for turn in range(1, 35):  # more than one read fetches
        last = create(client, str(turn), previous_response_id=last.id, stream=turn == 9)
        last = list(last)[-1].response if turn == 9 else last
    chained = router.last_prompt
    items = list(client.responses.input_items.list(last.id, order="asc", limit=30))
    assert [item.content[0].text for item in items] == [text for n in range(35) for text in (str(n), "A")][
        :-1
    ]
    assert client.responses.input_items.list(last.id).data[0].id == items[-1].id
    unstored = create(client, items, store=False)
    assert router.last_prompt == chained
    create(client, [items[0], {"type": "item_reference", "id": first.output[0].id}], store=False)
    assert chained.startswith(router.last_prompt.removesuffix("assistant\n"))
    assert client.responses.retrieve(last.id) == last
    client.responses.delete(first.id)
    for gone in (first, unstored):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone.id)
    with pytest.raises(openai.BadRequestError, match=f"previous_response_not_found|{first.id}"):
        create(client, previous_response_id=last.id)


def test_the_example_in_the_docs_runs(client, capsys):
    page = (REPOSITORY / "docs/reference/api.md").read_text()
    exec(re.search(r"```py\n(response = .*?)```", page, re.DOTALL)[1], {"client": client, "model": MODEL})
    assert capsys.readouterr().out.startswith("2 response.in_progress\n")


def test_another_tenant_finds_nothing(router, client):
    response = ended(client, create(client, background=True).id)
    with client_of(router, "theirs") as other:
        api = other.responses
        for use in (api.retrieve, api.cancel, api.delete, api.input_items.list):
            with pytest.raises(openai.NotFoundError):
                use(response.id)
        with pytest.raises(openai.NotFoundError):
            api.retrieve(response.id, stream=True)
        with pytest.raises(openai.BadRequestError, match="not found"):
            create(other, previous_response_id=response.id)
        with pytest.raises(openai.BadRequestError, match="not stored"):
            create(other, [{"id": response.output[0].id}])
    assert client.responses.retrieve(response.id).output_text == TEXT


def test_a_background_stream_outlives_its_connection_and_resumes_anywhere(router, client):
    router.fleet.hold_at = 3
    with create(client, background=True, stream=True) as stream:
        events = until_text(stream)
    response_id = events[0].response.id
    assert client.responses.retrieve(response_id).status == "in_progress"
    with pytest.raises(openai.BadRequestError, match="has not ended"):
        create(client, previous_response_id=response_id)
    rest = client.responses.retrieve(response_id, stream=True, starting_after=events[-1].sequence_number)
    router.fleet.hold_at = None
    check_whole(events := [*events, *rest], TEXT)
    for after in range(len(events)):
        again = client.responses.retrieve(response_id, stream=True, starting_after=after)
        assert list(again) == events[after + 1 :]
    assert client.responses.cancel(response_id).status == "completed"
    create(client, previous_response_id=response_id)
    assert TEXT in router.last_prompt


def test_a_background_response_that_is_cancelled_deleted_or_failed_says_so_and_stops(router, client):
    router.fleet.hold_at = 3
    cancelled, deleted = streams = [create(client, background=True, stream=True) for _ in range(2)]
    ids = [until_text(stream)[0].response.id for stream in streams]
    assert client.responses.cancel(ids[0]).status == client.responses.cancel(ids[0]).status == "cancelled"
    assert list(cancelled)[-1].response.status == "cancelled"
    client.responses.delete(ids[1])
    with pytest.raises(openai.APIError, match="was deleted"):
        list(deleted)
    router.wait_idle()
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(ids[1])
    router.fleet.failure = RequestError(503, "No worker came.")
    assert ended(client, create(client, background=True).id).error.message == "No worker came."


def test_background_responses_stay_within_the_stores_size(folder):
    with started(folder, response_store_bytes=200_000, api_keys=("unused", "theirs")) as (router, client):
        earlier = create(client, [{"role": "user", "content": "Hi", "id": "x" * 30_000}])
        for top_logprobs in (2, 20):  # which outgrow it with the last events, and before them
            router.say(TEXT * 6)
            last = list(create(client, background=True, stream=True, top_logprobs=top_logprobs))[-1]
            assert (last.type, last.response) == (
                "response.failed",
                client.responses.retrieve(last.response.id),
            )
            assert "--response-store-size" in last.response.error.message
            client.responses.delete(last.response.id)
        router.say(TEXT)
        router.fleet.hold_at = 1
        held = [create(client, previous_response_id=earlier.id, background=True) for _ in range(4)]
        with pytest.raises(openai.RateLimitError, match="no room"):
            create(client, background=True)
        with client_of(router, "theirs") as other:
            assert create(other, background=True).status == "queued"
        router.fleet.hold_at = None
        assert {ended(client, each.id).output_text for each in held} == {TEXT}
        assert create(client, background=True).status == "queued"


def test_one_tenants_many_streams_do_not_slow_anothers(monkeypatch):
    delays_s = []
    clock = SimpleNamespace(sleep=lambda delay_s: delays_s.append(delay_s) or asyncio.sleep(0))
    monkeypatch.setattr(writer, "asyncio", clock)

    async def wait_together(*ids):
        pace = writer.Pace()
        await asyncio.gather(*(pace.wait(Tenant(id=each), 0.05) for each in ids))

    asyncio.run(wait_together(*["heavy"] * 3000, "light"))
    assert delays_s[-2:] == [3, 0.05]


def test_without_a_shared_store_several_routers_refuse_only_what_needs_one(folder):
    with started(folder) as (router, client):
        earlier = create(client)
        router.fleet.num_routers = lambda: 2
        for fields in ({"store": True}, {"background": True}, {"previous_response_id": earlier.id}):
            with pytest.raises(openai.BadRequestError, match="--response-store redis://") as caught:
                create(client, **fields)
            assert [caught.value.param] == list(fields)
        assert (create(client).output_text, create(client).store, earlier.store) == (TEXT, False, True)


def test_a_drain_finishes_a_response_and_one_cut_short_goes_on_after_a_restart(folder, tmp_path):
    options = {"response_store": f"sqlite:///{tmp_path}/store.db"}
    with started(folder, **options) as (router, client):
        router.fleet.hold_at = 3
        finished = create(client, "SECRET", background=True)
        router.begin_drain()
        wait_until(router.gateway.problem, "the drain")
        router.fleet.hold_at = None
        wait_until(lambda: not router.backend.num_open, "the response to end")
    with started(folder, **options, drain_timeout_s=0) as (router, client):
        assert client.responses.retrieve(finished.id).output_text == TEXT
        router.fleet.hold_at = 5
        with create(client, background=True, stream=True, top_logprobs=1) as stream:
            events = until_text(stream)
        seed = router.last_params.seed
    with started(folder, **options) as (router, client):
        router.fleet.script[0] += 1  # which would show, if the answer began again
        after = events[-1].sequence_number
        events += client.responses.retrieve(events[0].response.id, stream=True, starting_after=after)
        check_whole(events, TEXT)
        assert "".join(entry.token for entry in events[-1].response.output[0].content[0].logprobs) == TEXT
        assert router.last_params.seed == seed
        assert any(b"SECRET" in file.read_bytes() for file in tmp_path.iterdir())
        client.responses.delete(finished.id)
        assert not any(b"SECRET" in file.read_bytes() for file in tmp_path.iterdir())
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
        with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as db, db:
            db.execute("UPDATE fields SET value = x'32' WHERE name = 'version'")
        with pytest.raises(openai.InternalServerError, match="A newer kvrelay"):
            client.responses.retrieve(events[0].response.id)


@needs_valkey
def test_a_store_that_hangs_or_dies_loses_no_answer(folder, valkey, monkeypatch):
    monkeypatch.setattr(store, "TIMEOUT_S", 0.5)
    with started(folder, **on(valkey)) as (router, client):
        for break_it, mend_it in (
            (
                lambda: valkey.process.send_signal(signal.SIGSTOP),
                lambda: valkey.process.send_signal(signal.SIGCONT),
            ),
            (valkey.kill, valkey.start),
        ):
            router.fleet.hold_at = 3
            stream = create(client, background=True, stream=True)
            events = until_text(stream)
            break_it()
            router.fleet.hold_at = None
            assert (create(client).output_text, list(create(client, stream=True))[-1].response.store) == (
                TEXT,
                False,
            )
            for fields in ({"background": True}, {"previous_response_id": events[0].response.id}):
                with pytest.raises(openai.InternalServerError) as caught:
                    create(client, **fields)
                assert (caught.value.status_code, caught.value.code) == (503, "store_unavailable")
            mend_it()
            check_whole([*events, *stream], TEXT)
            assert create(client).store


@needs_valkey
def test_a_stream_has_no_silent_gap_where_the_store_forgot_some_writes(folder, valkey):
    with (
        started(folder, **on(valkey)) as (router, client),
        redis.Redis.from_url(valkey.url, password=PASSWORD) as database,
    ):
        router.fleet.hold_at = 3
        with create(client, background=True, stream=True) as stream:
            events = until_text(stream)
            (key,) = database.keys(f"*{(response_id := events[0].response.id)}")
            snapshot = database.dump(key)
            router.fleet.hold_at = 9
            held = router.backend.model.tokenizer.decode(router.fleet.script[:9])
            until_text(stream, len(held) - len(text_of(events)))
        database.restore(key, 60_000, snapshot, replace=True)
        router.fleet.hold_at = None
        assert ended(client, response_id).output_text == TEXT
        with pytest.raises(openai.APIError, match="has lost a part"):
            list(client.responses.retrieve(response_id, stream=True))


@needs_valkey
def test_a_router_that_was_taken_for_dead_writes_no_more(folder, valkey, monkeypatch):
    with (
        started(folder, **on(valkey)) as (slow, slow_client),
        started(folder, **on(valkey)) as (other, client),
    ):
        slow.fleet.hold_at, other.fleet.hold_at = 3, 9
        slow.fleet.script[3:-1] = [50] * 99
        monkeypatch.setattr(store, "ROUTER_LEASE_S", -1)
        response_id = create(slow_client, background=True).id
        wait_until(lambda: slow.fleet.requests[0].logs[0].token_ids, "a token")
        stream = client.responses.retrieve(response_id, stream=True)
        wait_until(lambda: other.fleet.requests, "the take-over")
        monkeypatch.undo()
        slow.fleet.hold_at = None
        slow.wait_idle()
        other.fleet.hold_at = None
        check_whole(list(stream), TEXT)
