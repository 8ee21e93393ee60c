"""Workers whose KV leaves through proxies, behind a router, with the checks that every test ends on."""

import contextlib
import itertools
from dataclasses import dataclass

from kvrelay_cli.supervisor.ports import reserve_port
from kvrelay_rpc.addresses import join_address
from testing.checkpoints import random_prompt
from testing.proxy import Proxy
from testing.servers import Process, Server
from testing.traffic import PAGE_SIZE

BYTES_PER_TOKEN = 512  # of the tiny Llama in float32
PAGE_BYTES = PAGE_SIZE * BYTES_PER_TOKEN
PREFILL_POOL_TOKENS, DECODE_POOL_TOKENS = 8192, 2048  # of the pair that most tests share
_NEVER_S = 600  # longer than any test waits, so that what ends sooner did not merely time out
PATIENT_ROUTER = (f"--failure-timeout={_NEVER_S}",)

_seeds = itertools.count(1000)


def fresh_prompt(num_tokens):
    return random_prompt(num_tokens, next(_seeds))


def worker_flags(pool_tokens, *flags, page_size=PAGE_SIZE, lease_s=_NEVER_S):
    pool = f"--kv-cache-size={pool_tokens * BYTES_PER_TOKEN}"
    return "--device=cpu", f"--block-size={page_size}", pool, f"--kv-lease={lease_s}", *flags


def proxied_worker(cluster, role, *flags):
    """The worker, and the proxy through which its peers pull."""
    port = reserve_port(cluster.host, cluster)
    proxy = cluster.enter_context(Proxy(join_address(cluster.host, port), cluster.host))
    ports = f"--kv-port={port}", f"--advertised-kv-address={proxy.address}"
    return cluster.worker(role, *ports, *flags), proxy


class Stream:
    """A greedy completion that is read as the test asks."""

    def __init__(self, server, prompt, max_tokens, **params):
        self.prompt, self.max_tokens, self.token_ids = prompt, max_tokens, []
        self._events = server.stream(prompt=prompt, max_tokens=max_tokens, ignore_eos=True, **params)

    def read(self, num_tokens=None):
        """Until it has this many tokens, or to its end."""
        for event in self._events:
            self.token_ids += [
                token for choice in event["choices"] for token in choice.get("token_ids") or ()
            ]
            if num_tokens is not None and len(self.token_ids) >= num_tokens:
                break
        return self

    def hang_up(self):
        self._events.close()


@dataclass
class Deployment:
    server: Server
    oracle: object
    prefill: Process | None = None
    decode: Process | None = None
    link: Proxy | None = None  # from prefill to decode

    def begin(self, prompt, max_tokens, **params):
        """A stream that has its first token."""
        return Stream(self.server, prompt, max_tokens, **params).read(1)

    def finish(self, stream):
        assert len(stream.read().token_ids) == stream.max_tokens
        self.oracle.assert_greedy(stream.prompt, stream.token_ids)

    def complete(self, prompt, max_tokens=8):
        """Checks the tokens, and returns how many of the prompt's were cached."""
        reply = self.server.complete(prompt, max_tokens=max_tokens, ignore_eos=True)
        assert len(reply["token_ids"]) == max_tokens
        self.oracle.assert_greedy(prompt, reply["token_ids"])
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def wait_for_lane(self, role, condition, what):
        self.server.wait_for(lambda: all(map(condition, self.server.workers(role))), f"{role} to {what}", 60)

    def kill(self, worker):
        worker.kill()
        self.server.wait_for(lambda: not self._ids(worker.address), "the router to miss a worker")

    def restart(self, worker):
        """On its old ports."""
        worker.start().wait_ready()
        self.server.wait_ready()

    @contextlib.contextmanager
    def checked(self, *, killed=None):
        """Afterwards a plain request succeeds, no page is pinned, and only `killed` is a new process."""
        before = self._ids() - self._ids(killed.address if killed else "")
        yield self
        self.complete(fresh_prompt(40))
        self.server.wait_idle()
        assert before <= self._ids(), self.server.log_tail()

    def _ids(self, address=None):
        ready = [lane for lane in self.server.workers() if lane["state"] == "ready"]
        return {lane["id"] for lane in ready if address in (None, lane["address"])}
