"""A router over real workers, and the means to catch a stream in the act."""

import itertools
import re

from testing.servers import wait_until


class Deployment:
    def __init__(self, router, workers):
        self.router, self.workers = router, workers

    def with_role(self, role):
        return [worker for worker in self.workers if worker.role == role]

    def lane(self, worker):
        return next((lane for lane in self.router.workers() if lane["address"] == worker.address), {})

    def wait_state(self, worker, state):
        wait_until(lambda: self.lane(worker)["state"] == state, f"{worker.role} to be {state}")

    def busy(self, role):
        """The worker of this tier that runs a sequence, once there is one."""
        return wait_until(
            lambda: next((worker for worker in self.with_role(role) if self.lane(worker)["running"]), None),
            f"a {role} worker to run a sequence",
        )

    def continuations(self, cause):
        found = re.search(
            rf'continuations_total{{cause="{cause}"}} (\S+)', self.router.request("/metrics")[1]
        )
        return float(found[1]) if found else 0

    def restart_the_dead(self):
        for worker in self.workers:
            if worker.popen.poll() is not None:
                worker.start()

    def heal(self):
        self.restart_the_dead()
        for worker in self.workers:
            worker.wait_for(
                lambda worker=worker: (
                    (lane := self.lane(worker)).get("pid") == worker.pid and lane["state"] == "ready"
                ),
                "the router to take it",
            )
        self.router.wait_ready().wait_idle()


def begin(server, **request):
    """The events of a stream, which has already given its first."""
    events = server.stream(**request)
    return itertools.chain([next(events)], events)


def gather(events):
    """Each choice's ids, text, logprobs and finish reason, by index."""
    choices = {}
    for chunk in (chunk for event in events for chunk in event["choices"]):
        choice = choices.setdefault(chunk["index"], {"token_ids": [], "text": "", "logprobs": []})
        choice["token_ids"] += chunk["token_ids"]
        choice["text"] += chunk["text"]
        choice["logprobs"] += chunk["logprobs"]["token_logprobs"] if chunk["logprobs"] else []
        choice["finish_reason"] = chunk["finish_reason"]
    return choices
