"""Real agents edit a file over the Responses API, while a worker dies under them.

Install each apart, and put it on PATH:

    npm install @openai/codex
    python -m venv agents && agents/bin/pip install openai-agents
    printf '#!/bin/sh\\nexec %s/agents/bin/python "$@"\\n' "$PWD" > agents-python && chmod +x agents-python
"""

import json
import re
from pathlib import Path

import pytest

from testing import REPOSITORY
from testing.agents import MODEL, Sandbox, ScriptedService, call

pytestmark = pytest.mark.slow

KEY = "key-of-the-test"
TASK = "Fix the greeting in hello.txt."
DIFF = '@@\n-Helo, "world"\n+Hello, "world"\n'
PATCH = f"*** Begin Patch\n*** Update File: hello.txt\n{DIFF}*** End Patch\n"


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path) as sandbox:
        (sandbox.project / "hello.txt").write_text('Helo, "world"\n')
        yield sandbox
        assert (sandbox.project / "hello.txt").read_text() == 'Hello, "world"\n'
        assert not sandbox.refused


@pytest.fixture
def service(tmp_path):
    with ScriptedService(tmp_path / "model", None, "--api-key", KEY) as service:
        service.router.api_key = KEY
        service.kill_a_worker_after(20)
        yield service
        assert service.num_kills == 1


def results(prompt):
    return re.findall(r"<\|im_start\|>tool\n(.*?)<\|im_end\|>", prompt, re.DOTALL)


def say_in_turn(service, *calls):
    service.answer = lambda prompt: [*calls, "Fixed it."][len(results(prompt))]


def from_the_guide(beginning):
    guide = (REPOSITORY / "docs/guides/agents.md").read_text()
    return re.search(f"```\\w+\n({beginning}.*?)```", guide, re.DOTALL)[1]


def run_codex(sandbox, service, settings=""):
    config = from_the_guide("model = ")
    config = re.sub(r"(?m)^model = .*", f'model = "{MODEL}"', config).replace(
        "http://127.0.0.1:8000", service.url
    )
    config = re.sub(r"(?m)^model_context_window = .*", "", config)
    quiet = "analytics.enabled = false\nfeedback.enabled = false\nfeatures.plugins = false\n"
    (sandbox.home / ".codex").mkdir(exist_ok=True)
    (sandbox.home / ".codex/config.toml").write_text(
        f"check_for_update_on_startup = false\n{quiet}{settings}\n{config}"
    )
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox=workspace-write", TASK]
    assert sandbox.run(command, {"KVRELAY_API_KEY": KEY}).strip() == "Fixed it."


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
    assert 'Hello, "world"' in edit
    assert "<think>First the goal.</think>" in service.prompts[-1]
    assert service.prompts[-1].startswith(service.prompts[0])


@pytest.mark.needs("codex")
def test_codex_with_its_patch_grammar_and_tool_search(sandbox, service):
    """Codex offers these only to a model that its catalogue says has them."""
    models = json.loads(sandbox.run(["codex", "debug", "models", "--bundled"]))["models"]
    entry = next(each for each in models if each.get("apply_patch_tool_type") and not each.get("tool_mode"))
    (catalogue := sandbox.home / "models.json").write_text(json.dumps({"models": [entry | {"slug": MODEL}]}))
    say_in_turn(
        service,
        call("apply_patch", input=PATCH),
        call("tool_search", query="get goal"),
        call("goals.get_goal"),
    )
    run_codex(sandbox, service, f'model_catalog_json = "{catalogue}"')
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
    program = Path(__file__).with_name("agents_sdk_program.py")
    settings = {"OPENAI_BASE_URL": f"{service.url}/v1", "OPENAI_API_KEY": KEY}
    assert sandbox.run(["agents-python", program, MODEL, TASK, mode], settings).strip() == "Fixed it."
    assert results(service.prompts[-1]) == ['Helo, "world"\n', "completed", "Noted 2."]
    assert service.prompts[-1].count(TASK) == 1
    service.answer = lambda _: "Hi."
    example = from_the_guide("from agents").replace("coder", MODEL)
    settings["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    assert sandbox.run(["agents-python", "-c", example], settings) == "Hi.\n"
