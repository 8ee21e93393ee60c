import pytest

import kvrelay
from kvrelay_router.errors import RequestError
from tests.router.harness import Router


def test_an_overloaded_fleet_is_a_429_that_says_when_to_retry(folder):
    def refuse_if_overloaded(priority, tenant, max_queue_s):
        if priority >= 0:
            raise RequestError(429, "Overloaded.", code="overloaded", retry_after_s=int(max_queue_s))

    with Router(folder, max_queue_s=7) as router, kvrelay.Client(router.grpc_address) as client:
        router.fleet.refuse_if_overloaded = refuse_if_overloaded
        response = router.http.post("/v1/completions", json={"prompt": "a", "stream": True})
        assert (response.status_code, response.headers["Retry-After"]) == (429, "7")
        with pytest.raises(kvrelay.RateLimitError):
            client.generate("a")
        assert not router.fleet.requests
        assert client.generate("a", max_tokens=1, priority=-1).finish_reason == "length"
