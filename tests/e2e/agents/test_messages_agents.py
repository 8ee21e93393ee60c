"""Real agents edit a file over the Messages API, while a worker dies under them.

The programs come from `npm install opencode-ai @anthropic-ai/claude-code`.
"""

import json
import os

import anthropic
import pytest

from testing.agents import MODEL, Sandbox, ScriptedService, call

pytestmark = pytest.mark.slow

KEY = "key-of-the-test"
TASK = "Fix the greeting in hello.txt."
RESULT = "<|im_start|>tool\n"


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path) as sandbox:
        (sandbox.project / "hello.txt").write_text("Helo, world\n")
        yield sandbox


@pytest.fixture
def service(tmp_path):
    with ScriptedService(tmp_path / "model", None, "--api-key", KEY) as service:
        yield service


def direct(service, *calls):
    """The model makes these calls, one a turn, and then says that it is done. A worker dies in the first."""

    def answer(prompt):
        if '"parameters"' not in prompt:  # a side request, such as for a title
            return "Greeting"
        if RESULT not in prompt:
            service.kill_a_worker_after(30)
        return [*calls, "All done."][prompt.count(RESULT)]

    service.answer = answer


def check_outcome(service, sandbox, output):
    assert (sandbox.project / "hello.txt").read_text() == "Hello, world\n"
    assert "All done." in output
    assert service.num_kills == 1
    turns = [prompt for prompt in service.prompts if '"parameters"' in prompt]
    assert "Helo, world" in turns[1].partition(RESULT)[2]
    # What the prefix cache needs: the last turn's prompt begins with the whole of the first's.
    assert turns[-1].startswith(turns[0].rpartition("<|im_start|>assistant")[0])
    assert not sandbox.refused
    assert "Traceback" not in service.router.log


def test_the_sdks_tool_runner(service, sandbox):
    @anthropic.beta_tool
    def read(path: str) -> str:
        """Read a file."""
        return (sandbox.project / path).read_text()

    @anthropic.beta_tool
    def write(path: str, text: str) -> str:
        """Replace a file's text."""
        return f"Wrote {(sandbox.project / path).write_text(text)} characters."

    direct(service, call("read", path="hello.txt"), call("write", path="hello.txt", text="Hello, world\n"))
    with anthropic.Anthropic(base_url=service.url, api_key=KEY, max_retries=0) as client:
        last = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=4096,
            messages=[{"role": "user", "content": TASK}],
            tools=[read, write],
            thinking={"type": "enabled", "budget_tokens": 1024},
            stream=True,
        ).until_done()
    check_outcome(service, sandbox, last.content[-1].text)
    assert service.prompts[-1].count("<think>Let me see.</think>") == 2


@pytest.mark.needs("opencode")
def test_opencode(service, sandbox):
    provider = {
        "npm": "@ai-sdk/anthropic",
        "options": {"baseURL": f"{service.url}/v1", "apiKey": "{env:KVRELAY_API_KEY}"},
        "models": {MODEL: {"limit": {"context": 200_000, "output": 8192}}},
    }
    settings = {
        "model": f"kvrelay/{MODEL}",
        "provider": {"kvrelay": provider},
        "enabled_providers": ["kvrelay"],
    }
    (sandbox.project / "opencode.json").write_text(
        json.dumps(settings | {"autoupdate": False, "share": "disabled"})
    )
    path = str(sandbox.project / "hello.txt")
    direct(
        service, call("read", filePath=path), call("edit", filePath=path, oldString="Helo", newString="Hello")
    )
    off = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
    quiet = {f"OPENCODE_DISABLE_{name}": "1" for name in off} | {"npm_config_offline": "true"}
    check_outcome(service, sandbox, sandbox.run(["opencode", "run", TASK], quiet | {"KVRELAY_API_KEY": KEY}))


@pytest.mark.needs("claude")
def test_claude_code(service, sandbox):
    path = str(sandbox.project / "hello.txt")
    direct(
        service,
        call("Read", file_path=path),
        call("Edit", file_path=path, old_string="Helo", new_string="Hello"),
    )
    settings = {
        "ANTHROPIC_BASE_URL": service.url,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_MODEL": MODEL,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "262144",
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": MODEL for size in ("OPUS", "SONNET", "HAIKU")},
        **dict.fromkeys(
            ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"), "1"
        ),
        "TMPDIR": os.fspath(sandbox.home),
    }
    output = sandbox.run(["claude", "--print", TASK, "--allowedTools", "Read,Edit"], settings)
    check_outcome(service, sandbox, output)
    assert not any("x-anthropic-billing-header" in prompt for prompt in service.prompts)
    assert service.prompts[-1].count("<think>Let me see.</think>") == 2  # it has them only as signatures
