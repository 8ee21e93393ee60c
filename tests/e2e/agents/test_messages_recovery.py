"""A stream of Anthropic's API across a real worker that is killed."""

import os
import signal

import anthropic
import pytest

from testing.servers import serve


@pytest.mark.slow
def test_a_messages_stream_survives_a_killed_worker(checkpoint):
    with (
        serve(checkpoint(), "--device=cpu", "--kv-cache-size=8MiB", "--failure-timeout=60") as server,
        anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client,
    ):

        def open_stream(nonce):
            return client.messages.stream(
                model=server.model_name,
                system=f"x-anthropic-billing-header: cch={nonce};\n" + "Be brief. " * 20,
                messages=[{"role": "user", "content": "Hi"}],
                max_tokens=800,
                extra_body={"ignore_eos": True, "temperature": 0.9, "seed": 5},
            )

        with open_stream("a") as stream:
            expected = stream.get_final_message()
        server.wait_idle()
        with open_stream("b") as stream:
            worker = server.wait_for(
                lambda: [w for w in server.workers("decode") if w["running"]], "a hand-off"
            )
            os.kill(worker[0]["pid"], signal.SIGKILL)
            actual = stream.get_final_message()
        server.wait_for(lambda: "recoveries=1" in server.log, "the request's line in the log", 10)
    assert (actual.content, actual.stop_reason) == (expected.content, "max_tokens")
    assert actual.usage.output_tokens == 800
    assert actual.usage.cache_read_input_tokens > 16 >= actual.usage.input_tokens  # despite the billing line
