"""Each mode of the Responses API gives the same answer when a real worker or router is killed under it."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from testing.servers import Cluster, wait_until
from testing.valkey import PASSWORD, Valkey
from tests.e2e.recovery.deployment import Deployment
from tests.router.api.responses.rig import client_of, ended, text_of, until_text

pytestmark = pytest.mark.slow

LINES = {"type": "grammar", "syntax": "lark", "definition": 'start: line~150\nline: /[a-z"]{2}/ "\\n"'}
FORCED = {
    "tools": [
        {
            "type": "namespace",
            "name": "my",
            "description": "",
            "tools": [{"type": "custom", "name": "note", "format": LINES}],
        }
    ],
    "tool_choice": {"type": "custom", "name": "note"},
    "max_output_tokens": 1200,
}


@pytest.fixture(scope="module")
def cluster(checkpoint):
    with Cluster(checkpoint()) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def deployment(cluster):
    roles = ("prefill", "decode", "decode")
    workers = [cluster.worker(role, "--device=cpu", "--kv-cache-size=16MiB") for role in roles]
    return Deployment(cluster.router(*workers, flags=["--failure-timeout=60"]).wait_ready(), workers)


def create(client, router, **fields):
    request = {"model": router.model_name, "input": "Hi", "temperature": 0, "max_output_tokens": 600}
    return client.responses.create(**request | fields, extra_body={"ignore_eos": True})


def answer_of(response):
    (item,) = response.output
    return item.input if item.type == "custom_tool_call" else item.content[0].text


def check_stream(events, expected):
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert text_of(events) + text_of(events, "custom_tool_call_input") == answer_of(expected)
    assert (answer_of(events[-1].response), events[-1].response.status) == (
        answer_of(expected),
        expected.status,
    )


def test_every_mode_survives_a_killed_worker(deployment):
    router = deployment.router
    with client_of(router) as client, ThreadPoolExecutor(8) as threads:
        first = create(client, router, max_output_tokens=8)
        modes = [{}, {"previous_response_id": first.id}, {"top_logprobs": 1}, FORCED]
        expected = list(threads.map(lambda mode: create(client, router, **mode), modes))
        assert answer_of(expected[-1]).count("\n") == 150
        spare, victim = deployment.with_role("decode")
        spare.kill()  # so that all of them run on the other
        deployment.wait_state(spare, "down")
        before = deployment.continuations("worker_lost")

        whole = threads.submit(create, client, router)
        polled = create(client, router, background=True)
        opening = threads.map(lambda mode: create(client, router, stream=True, **mode), modes)
        with create(client, router, stream=True, background=True) as stream:
            seen = until_text(stream, 20)
        streams = list(opening)
        victim.kill()
        deployment.restart_the_dead()

        for stream, response in zip(streams, expected, strict=True):
            check_stream(events := list(stream), response)
            assert client.responses.retrieve(events[0].response.id) == events[-1].response
        rest = client.responses.retrieve(
            seen[0].response.id, stream=True, starting_after=seen[-1].sequence_number
        )
        check_stream([*seen, *rest], expected[0])
        assert answer_of(whole.result()) == answer_of(ended(client, polled.id)) == answer_of(expected[0])
        assert deployment.continuations("worker_lost") - before == 7


@pytest.mark.needs("valkey-server")
def test_another_router_continues_a_dead_ones_response_if_they_share_a_store(deployment, cluster, tmp_path):
    deployment.heal()
    with Valkey(tmp_path) as valkey, client_of(deployment.router) as alone:
        expected = create(alone, deployment.router, store=True)
        env = {"KVRELAY_RESPONSE_STORE": valkey.url, "KVRELAY_RESPONSE_STORE_PASSWORD": PASSWORD}
        doomed, other = routers = [
            cluster.router(*deployment.workers, flags=["--failure-timeout=60"], env=env) for _ in range(2)
        ]
        for router in routers:
            router.wait_ready()
        wait_until(lambda: not create(alone, doomed, max_output_tokens=1).store, "the routers to be counted")
        with pytest.raises(openai.BadRequestError, match="Several routers"):
            create(alone, doomed, background=True)

        with client_of(doomed) as client, create(client, doomed, background=True, stream=True) as stream:
            seen = until_text(stream, 20)
            doomed.signal(signal.SIGKILL)
        with client_of(other) as client:
            response_id = seen[0].response.id
            rest = client.responses.retrieve(
                response_id, stream=True, starting_after=seen[-1].sequence_number
            )
            check_stream([*seen, *rest], expected)
            assert create(client, other, previous_response_id=response_id, max_output_tokens=1).store
        assert "resumed_tokens" in other.log
        assert other.stop() == 0
        assert "Traceback" not in other.log
        assert PASSWORD not in other.log
        wait_until(lambda: create(alone, doomed, max_output_tokens=1).store, "the routers to have left")
