"""The status report, in a terminal and in Chromium."""

import base64
import http.client
import json
import shutil
import subprocess
from contextlib import ExitStack, closing

import pytest

from kvrelay_cli.supervisor.ports import reserve_port
from testing.servers import KVRELAY, clean_environment
from tests.e2e.handoff.deployment import fresh_prompt

KEY = "admin:key"


def status(*arguments, env=None):
    command = [*KVRELAY, "status", *arguments]
    return subprocess.run(command, env=clean_environment(env), capture_output=True, text=True)


def ask(router, path, method="GET", **headers):
    with closing(http.client.HTTPConnection(router.host, router.port)) as client:
        client.request(method, path, headers=headers)
        return client.getresponse().status


@pytest.fixture(scope="module")
def keyed(shared_roles):
    """A router with an admin key, whose one worker never comes."""
    router = shared_roles.cluster.router(shared_roles.router.grpc_address, env={"KVRELAY_ADMIN_KEY": KEY})
    router.wait_for(lambda: "does not serve this router" in router.log, "it to try its worker")
    yield router
    router.kill()


def test_the_report_follows_the_traffic(roles):
    router, prompt = roles.router, fresh_prompt(64)
    router.wait_idle()
    before = router.request("/status.json")[1]
    for _ in range(2):
        router.complete(prompt, max_tokens=5, ignore_eos=True)

    def has_flowed():
        report = router.request("/status.json")[1]
        return report["workers"][1]["generated_tokens"] == before["workers"][1]["generated_tokens"] + 8

    router.wait_for(has_flowed, "the decode worker's count", 60)
    after = json.loads(status(router.address, "--json").stdout)
    growth = {name: count - before["requests"][name] for name, count in after["requests"].items()}
    assert (growth["completed"], growth["prompt_tokens"], growth["cached_tokens"]) == (2, 128, 63)
    assert 0 < after["latency_s"]["first_token"]["p50"] < after["latency_s"]["request"]["p99"]
    assert [list(worker["cache"]) for worker in after["workers"]] == [
        ["device", "cpu", "disk"],
        ["device", "cpu"],
    ]
    assert after["cache"]["device"]["capacity_bytes"] == router.total("pages_total") * 16 * 512
    assert after["cache"]["device"]["used_bytes"] >= 2 * 64 * 512


def test_it_says_how_kv_moves_between_each_pair_and_why(roles):
    router = roles.router
    router.complete(fresh_prompt(64), max_tokens=2, ignore_eos=True)
    links = router.wait_for(lambda: router.request("/status.json")[1]["kv_links"], "a link", 60)
    (link,) = (link for link in links if link["to"] == roles.decode.address)
    assert (link["from"], link["transport"]) == ([roles.prefill.address], "tcp")
    assert list(link["skipped"]) == ["ipc", "nixl", "nccl"]
    why = f"nixl: {link['skipped']['nixl']}"
    assert why in roles.decode.log
    assert any(
        roles.prefill.address in line and why in line for line in status(router.url).stdout.splitlines()
    )


def test_the_command_prints_a_table_and_no_control_character(roles):
    assert roles.router.request("/v1/nothing")[0] == 404
    shown = status(f"{roles.router.url}/v1")
    assert "not_found (404)" in shown.stdout
    assert roles.router.workers()[0]["fingerprint"] in shown.stdout
    assert shown.returncode == 0
    assert shown.stdout.startswith("<img src=x onerror=alert(1)>\\x1b[31m: ready\n")
    assert [roles.decode.address, "decode", "ready"] in [
        line.split()[:3] for line in shown.stdout.splitlines()
    ]


@pytest.mark.slow
def test_the_command_names_an_address_with_a_typo_while_the_others_serve(roles):
    with ExitStack() as stack:
        typo = f"127.0.0.1:{reserve_port('127.0.0.1', stack)}"
        router = roles.cluster.router(roles.decode, typo, flags=["--failure-timeout=2"]).wait_ready()
        stack.callback(router.kill)
        shown = status(router.url)
        assert shown.returncode == 0
        assert shown.stdout.splitlines()[1].startswith(f"No worker has answered at {typo}")
        assert f"No worker has answered at {typo}" in router.log


def test_the_command_says_what_is_wrong(roles, keyed):
    assert "KVRELAY_ADMIN_KEY" in status(keyed.url).stderr
    assert "No router answered" in status(roles.router.grpc_address).stderr
    unready = status(keyed.url, env={"KVRELAY_ADMIN_KEY": KEY})
    assert (unready.returncode, "not ready" in unready.stdout) == (1, True)


@pytest.mark.parametrize("path", ["/status", "/status.json"])
def test_it_is_under_the_admin_rule(roles, keyed, path):
    def basic(password):
        return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()

    assert (ask(roles.router, path), ask(roles.router, path, Forwarded="for=10.0.0.7")) == (200, 403)
    assert [ask(keyed, path, Authorization=right) for right in (f"Bearer {KEY}", basic(KEY))] == [200, 200]
    assert {ask(keyed, path, Authorization=wrong) for wrong in ("", basic("x"), "Basic é", "Basic /w==")} == {
        401
    }
    assert ask(keyed, "/admin/clear_cache", "POST", Authorization=basic(KEY)) == 401


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_the_page_is_live_and_self_contained(roles, keyed, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    router, urls, errors = roles.router, [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 860})
        page.on("request", lambda request: urls.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        assert router.request("/v1/completions", {"model": "other", "prompt": "a"})[0] == 404
        router.wait_for(lambda: len(router.request("/status.json")[1]["per_second_history"]) > 2, "flows")
        with page.expect_response("**/status.json"):
            page.goto(f"{router.url}/status")
        assert len(page.locator("#flows polyline").first.get_attribute("points").split()) > 2
        expect(page.locator("#errors")).to_contain_text("404 model_not_found")

        expect(page.locator("#state")).to_have_text("ready")
        expect(page.locator("#model")).to_have_text(router.model_name)
        expect(page.locator("img")).to_have_count(0)
        generated = page.locator("#flows div", has_text="generated").locator("strong")
        expect(generated).to_have_text("0")
        while generated.text_content() == "0":
            router.complete(fresh_prompt(300), max_tokens=50, ignore_eos=True)
        expect(page.locator("#latency tr", has_text="Per token")).to_contain_text("ms")
        expect(page.locator("#links")).to_contain_text("ipc: this worker has no GPU")

        roles.decode.kill()
        expect(page.locator("#workers tr", has_text=roles.decode.address)).to_contain_text("down")
        expect(page.locator("#events li").first).to_contain_text("Lost the decode worker")
        page.screenshot(path=tmp_path / "status.png")
        assert errors == []
        assert set(urls) == {f"{router.url}/status", f"{router.url}/status.json"}

        page.context.set_offline(True)
        expect(page.locator("#state")).to_have_text("unreachable")
        page.context.set_offline(False)
        expect(page.locator("#state")).to_have_text("ready")

        page = browser.new_page(http_credentials={"username": "anyone", "password": KEY})
        page.goto(f"{keyed.url}/status")
        expect(page.locator("#problem")).to_contain_text("does not serve this router")
