"""Real agents, set up with the lines of docs/guides/agents.md, edit a file while a worker dies under them.

Install each apart, and put it on PATH:

    npm install @openai/codex opencode-ai @anthropic-ai/claude-code
    python -m venv agents && agents/bin/pip install openai-agents
    printf '#!/bin/sh\\nexec %s/agents/bin/python "$@"\\n' "$PWD" > agents-python && chmod +x agents-python
"""

import json
import re
import sys
from pathlib import Path

import anthropic
import pytest

from testing import REPOSITORY
from testing.agents import MODEL, Sandbox, ScriptedService, call

pytestmark = pytest.mark.slow

KEY = "key-of-the-test"
TASK = "Fix the greeting in hello.txt."
BEFORE, AFTER = 'Helo, "world"\n', 'Hello, "world"\n'
DIFF = f"@@\n-{BEFORE}+{AFTER}"
PATCH = f"*** Begin Patch\n*** Update File: hello.txt\n{DIFF}*** End Patch\n"
THOUGHT = "<think>Let me see.</think>"


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path) as sandbox:
        sandbox.environment["KVRELAY_API_KEY"] = KEY
        (sandbox.project / "hello.txt").write_text(BEFORE)
        (sandbox.home / ".codex").mkdir()
        yield sandbox
        assert (sandbox.project / "hello.txt").read_text() == AFTER
        assert not sandbox.refused


@pytest.fixture
def service(tmp_path):
    with ScriptedService(tmp_path / "model", None, "--api-key", KEY) as service:
        yield service
        assert service.num_kills == 1
        # What the prefix cache needs: the next turn's prompt begins with the whole of the first's.
        first, second, *_ = turns(service)
        assert second.startswith(first.rpartition("<|im_start|>assistant")[0])
        assert "Traceback" not in service.router.log


def turns(service):
    return [prompt for prompt in service.prompts if '"parameters"' in prompt]


def results(prompt):
    return re.findall(r"<\|im_start\|>tool\n(.*?)<\|im_end\|>", prompt, re.DOTALL)


def say_in_turn(service, *calls):
    """The model makes these calls, one a turn, and then says that it is done. A worker dies in the first."""

    def answer(prompt):
        if '"parameters"' not in prompt:  # a request with no tools, such as for a title
            return "Hi."
        if not results(prompt):
            service.kill_a_worker_after(20)
        return [*calls, "Fixed it."][len(results(prompt))]

    service.answer = answer


def from_the_guide(service, heading):
    """The blocks of code in a section."""
    guide = (REPOSITORY / "docs/guides/agents.md").read_text()
    section = guide.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    section = section.replace("http://127.0.0.1:8000", service.url).replace("coder", MODEL)
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


def after(lines, *command):
    """A command that runs in the shell that these lines have set up."""
    return ["bash", "-ec", f'{lines}\nexec "$@"', "bash", *command]


def test_anthropics_sdk(sandbox, service):
    @anthropic.beta_tool
    def read(path: str) -> str:
        """Read a file."""
        return (sandbox.project / path).read_text()

    @anthropic.beta_tool
    def write(path: str, text: str) -> str:
        """Replace a file's text."""
        return f"Wrote {(sandbox.project / path).write_text(text)} characters."

    say_in_turn(service, call("read", path="hello.txt"), call("write", path="hello.txt", text=AFTER))
    with anthropic.Anthropic(base_url=service.url, api_key=KEY, max_retries=0) as client:
        last = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=4096,
            messages=[{"role": "user", "content": TASK}],
            tools=[read, write],
            thinking={"type": "enabled", "budget_tokens": 1024},
            stream=True,
        ).until_done()
    assert last.content[-1].text == "Fixed it."
    assert results(turns(service)[-1])[0] == BEFORE
    assert turns(service)[-1].count(THOUGHT) == 2
    set_up, example = from_the_guide(service, "Anthropic's SDK")
    assert sandbox.run(after(set_up, sys.executable, "-c", example)) == "Hi.\n"


@pytest.mark.needs("opencode")
def test_opencode(sandbox, service):
    (settings,) = from_the_guide(service, "opencode")
    (sandbox.project / "opencode.json").write_text(settings)
    path = str(sandbox.project / "hello.txt")
    say_in_turn(
        service, call("read", filePath=path), call("edit", filePath=path, oldString="Helo", newString="Hello")
    )
    off = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
    quiet = {f"OPENCODE_DISABLE_{name}": "1" for name in off} | {"npm_config_offline": "true"}
    assert "Fixed it." in sandbox.run(["opencode", "run", TASK], quiet)
    assert BEFORE in results(turns(service)[-1])[0]


@pytest.mark.needs("claude")
def test_claude_code(sandbox, service):
    path = str(sandbox.project / "hello.txt")
    say_in_turn(
        service,
        call("Read", file_path=path),
        call("Edit", file_path=path, old_string="Helo", new_string="Hello"),
    )
    (set_up,) = from_the_guide(service, "Claude Code")
    command = after(set_up.removesuffix("claude\n"), "claude", "--print", TASK, "--allowedTools", "Read,Edit")
    quiet = {"DISABLE_TELEMETRY": "1", "DISABLE_AUTOUPDATER": "1", "TMPDIR": str(sandbox.home)}
    assert "Fixed it." in sandbox.run(command, quiet)
    assert BEFORE in results(turns(service)[-1])[0]
    assert not any("x-anthropic-billing-header" in prompt for prompt in service.prompts)
    assert turns(service)[-1].count(THOUGHT) == 2  # it has them only as signatures


def run_codex(sandbox, service, settings=""):
    config, _ = from_the_guide(service, "Codex")
    quiet = "analytics.enabled = false\nfeedback.enabled = false\nfeatures.plugins = false\n"
    (sandbox.home / ".codex/config.toml").write_text(
        f"check_for_update_on_startup = false\n{quiet}{settings}\n{config}"
    )
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox=workspace-write", TASK]
    assert sandbox.run(command).strip() == "Fixed it."
    assert '"name": "view_image"' not in service.prompts[-1]


@pytest.mark.needs("codex")
def test_codex(sandbox, service):
    say_in_turn(
        service,
        "<think>First the goal.</think>" + call("goals.get_goal"),
        "Editing." + call("exec_command", cmd="sed -i s/Helo/Hello/ hello.txt && cat hello.txt", login=False),
    )
    run_codex(sandbox, service)
    goal, edit = results(service.prompts[-1])
    assert "goal" in json.loads(goal)
    assert AFTER in edit
    assert "<think>First the goal.</think>" in service.prompts[-1]


@pytest.mark.needs("codex", "jq")
def test_codex_with_its_patch_grammar_and_tool_search(sandbox, service):
    """Codex offers these only to a model that its catalogue says has them."""
    sandbox.run(after(from_the_guide(service, "Codex")[1], "true"))
    say_in_turn(
        service,
        call("apply_patch", input=PATCH),
        call("tool_search", query="get goal"),
        call("goals.get_goal"),
    )
    run_codex(sandbox, service, 'model_catalog_json = "models.json"')
    assert "goal" in json.loads(results(service.prompts[-1])[2])
    assert all(start.params.grammar for worker in service.workers for start in worker.starts)


@pytest.mark.needs("agents-python")
@pytest.mark.parametrize("mode", ["streamed", "chained"])
def test_the_agents_sdk(sandbox, service, mode):
    say_in_turn(
        service,
        call("files.read", path="hello.txt"),
        call("apply_patch", type="update_file", path="hello.txt", diff=DIFF),
        call("note", input='- "Helo"\n- fixed\n'),
    )
    set_up, example = from_the_guide(service, "The OpenAI Agents SDK")
    program = Path(__file__).with_name("agents_sdk_program.py")
    assert sandbox.run(after(set_up, "agents-python", program, MODEL, TASK, mode)) == "Fixed it.\n"
    assert results(service.prompts[-1]) == [BEFORE, "completed", "Noted 2."]
    assert service.prompts[-1].count(TASK) == 1
    assert sandbox.run(after(set_up, "agents-python", "-c", example)) == "Hi.\n"
