"""What tenants find in real workers' caches."""

import pytest

from testing.checkpoints import random_prompt
from testing.servers import serve

FLAGS = "--device=cpu", "--colocate", "--block-size=16", "--kv-cache-size=16MiB"
PROMPT = random_prompt(100)

pytestmark = pytest.mark.slow


def cached_tokens(server, key, max_tokens=1):
    server.api_key = key
    reply = server.complete(PROMPT, max_tokens=max_tokens, ignore_eos=True)
    server.wait_idle()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_disk_tier_follows_names_and_the_default_tenant_has_the_releases(checkpoint, released, tmp_path):
    flags, file = (*FLAGS, f"--disk-cache={tmp_path / 'kv'}"), tmp_path / "tenants.yaml"
    with serve(checkpoint(), *flags, api_key="old", env=released) as server:
        assert cached_tokens(server, "old") == 0
        assert server.stop() == 0
    for tenants in (
        "[{name: a, keys: k1}, {name: default, keys: k2}]",
        "[{name: b, keys: k1}, {name: a, keys: k2}]",
    ):
        file.write_text(f"tenants: {tenants}")
        with serve(checkpoint(), *flags, f"--tenants={file}") as server:
            assert [cached_tokens(server, key) for key in ("k1", "k2")] == [0, 99]
            assert server.stop() == 0


def test_one_tenants_answer_is_no_draft_for_another(checkpoint):
    with serve(checkpoint(), *FLAGS, "--speculate=suffix:4", "--api-key", "a", "b") as server:

        def accepted(key):
            before, done = server.total("accepted_tokens"), server.total("generated_tokens") + 60
            cached_tokens(server, key, max_tokens=60)
            server.wait_for(lambda: server.total("generated_tokens") == done, "the worker's report")
            return server.total("accepted_tokens") - before

        first, repeated, other = map(accepted, "aab")
    assert max(first, other) < repeated / 2
