"""Runs other people's agents against a real router, whose model says what the test tells it to.

def answer(prompt):
    return "Done." if "<|im_start|>tool" in prompt else call("write", path="a.txt", text="Hi")

with ScriptedService(tmp_path / "model", answer) as service, Sandbox(tmp_path) as sandbox:
    sandbox.run(["agent", "--url", service.url, "--model", MODEL, "Write a.txt."])
    assert (sandbox.project / "a.txt").read_text() == "Hi"
"""

import asyncio
import contextlib
import functools
import json
import os
import signal
import socketserver
import subprocess
import threading

from kvrelay_cli.hub.files import describe_model
from testing.checkpoints import TURN_END_ID, build_tokenizer
from testing.grammars import LocalMatchers
from testing.scripted_worker import ScriptedWorker
from testing.servers import PATIENCE_S, Cluster

MODEL = "scripted"
MAX_MODEL_LEN = 1 << 20  # the tokenizer's tokens are hardly longer than bytes
# In the manner of Qwen3's: it knows tools, Hermes calls and reasoning.
AGENT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    "{% if enable_thinking is true %}<think>\n{% endif %}{% endif %}"
)


def call(name, /, **arguments):
    """A tool call, as the model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedService(contextlib.ExitStack):
    """A `kvrelay router` process, and two workers whose answer to a prompt's text is `answer(prompt)`.

    If the prompt opens a reasoning section, a thought comes first. An answer that its request's grammar does
    not allow fails the test, since no real model could have given it. With a `tokenizer`, which brings its
    own template, `answer` writes the thought too.
    """

    def __init__(self, folder, answer, *flags, tokenizer=None):
        super().__init__()
        self.answer = answer
        self.prompts = []  # the text of each, in order
        self.num_kills = 0
        self._kill_after = None
        self._folder, self._tokenizer = folder, tokenizer or build_tokenizer()
        self._thought = "" if tokenizer else "Let me see.</think>"
        if tokenizer is None:
            self._tokenizer.chat_template = AGENT_TEMPLATE
        self._tokenizer.save_pretrained(folder)
        config = {"vocab_size": len(self._tokenizer), "eos_token_id": TURN_END_ID, "model_type": "llama"}
        (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": MAX_MODEL_LEN}))
        self._flags = ["--served-model-name", MODEL, "--failure-timeout=60", *flags]
        self._scripts, self._mistakes = {}, []

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.callback(self._check_mistakes)
            self._cluster = stack.enter_context(Cluster(self._folder))
            self._loop = asyncio.new_event_loop()
            stack.callback(self._loop.close)
            (thread := threading.Thread(target=self._loop.run_forever)).start()
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            self.workers = [self._start_worker(stack) for _ in range(2)]
            self.router = self.add_router()
            self.url = self.router.url
            self.push(stack.pop_all())
        return self

    def add_router(self):
        """Another router, with the same workers and flags."""
        return self._cluster.router(*self.workers, flags=self._flags).wait_ready()

    def kill_a_worker_after(self, num_tokens):
        """The next worker to reach so many tokens of an answer dies there."""
        self._kill_after = num_tokens

    def _start_worker(self, stack):
        sizes = dict.fromkeys(("max_model_len", "capacity_tokens", "chunk_tokens"), MAX_MODEL_LEN)
        digest = describe_model(MODEL, self._folder, {}).digest
        worker = ScriptedWorker(digest=digest, secret=self._cluster.secret, before_step=self._kill, **sizes)
        worker.sample = self._sample
        self._wait(worker.start())
        stack.callback(lambda: self._wait(worker.stop()))
        return worker

    def _wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE_S)

    def _kill(self, worker, sequences):
        if any(len(each.token_ids) - len(each.continuation.prompt) == self._kill_after for each in sequences):
            self._kill_after = None
            self.num_kills += 1
            worker.crash()

    def _sample(self, sequence):
        prompt, params = sequence.continuation.prompt, sequence.continuation.params
        if (key := (params.seed, len(prompt))) not in self._scripts:
            try:
                self._scripts[key] = self._script(list(prompt.token_ids), params.grammar)
            except Exception as error:
                self._mistakes.append(error)
                self._scripts[key] = [TURN_END_ID]
        script = self._scripts[key]
        return script[min(len(sequence.token_ids) - len(prompt), len(script) - 1)]

    def _script(self, prompt_ids, grammar):
        self.prompts.append(prompt := self._tokenizer.decode(prompt_ids))
        text = self._thought * prompt.endswith("<think>\n") + self.answer(prompt)
        token_ids = self._tokenizer.encode(text, add_special_tokens=False)
        if grammar:
            assert TURN_END_ID in self._matchers.start(grammar, token_ids).allowed(), f"unfinished: {text}"
        return [*token_ids, TURN_END_ID]

    @functools.cached_property
    def _matchers(self):
        return LocalMatchers(self._folder, len(self._tokenizer))

    def _check_mistakes(self):
        if self._mistakes:
            raise self._mistakes[0]


class Sandbox(contextlib.ExitStack):
    """A private home and project folder for a program, with none of our variables.

    Its proxy refuses everything beyond loopback, and `refused` lists what was asked of it.
    """

    def __init__(self, folder):
        super().__init__()
        self.home, self.project = folder / "home", folder / "project"
        self.home.mkdir()
        self.project.mkdir()
        refused = self.refused = []

        class Refusal(socketserver.StreamRequestHandler):
            def handle(self):
                refused.append(self.rfile.readline().decode(errors="replace").strip())
                self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")

        proxy = self.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refusal))
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        self.callback(proxy.shutdown)
        proxies = dict.fromkeys(
            ("http_proxy", "https_proxy", "all_proxy"), f"http://127.0.0.1:{proxy.server_address[1]}"
        ) | {"no_proxy": "127.0.0.1,localhost"}
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.home),
            "PWD": str(self.project),
            "LANG": "C.UTF-8",
            "DO_NOT_TRACK": "1",
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
        }

    def run(self, command, env=None, timeout_s=PATIENCE_S):
        """The output of a command that must succeed. Whatever it leaves running is killed."""
        with subprocess.Popen(
            command,
            cwd=self.project,
            env=self.environment | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as program:
            try:
                output, errors = program.communicate(timeout=timeout_s)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(program.pid, signal.SIGKILL)
        assert program.returncode == 0, f"{command[0]} failed:\n{output[-3000:]}\n{errors[-3000:]}"
        return output
