"""From a request to its grammar, its matcher and its parsed answer, all in the test's own process."""

import dataclasses
import json
import re

from msgspec.structs import asdict

from kvrelay_core.config import ModelSource, RouterConfig
from kvrelay_router.errors import RequestError
from kvrelay_router.inputs.bodies import ChatBody
from kvrelay_router.inputs.decoding import convert_body
from kvrelay_router.inputs.jobs import make_job
from kvrelay_router.inputs.sampling import Room
from kvrelay_router.inputs.tool_choice import RestrictedChatBody
from kvrelay_router.outputs.answer_parser import HARMONY_TAGS
from kvrelay_router.outputs.message import MessageBuilder
from kvrelay_router.outputs.output_processor import OutputProcessor
from kvrelay_router.outputs.tool_parsers import TOOL_FORMATS
from kvrelay_router.request import ChoiceLog
from kvrelay_router.served_model import load_served_model
from kvrelay_router.structured_output.service import GrammarService
from kvrelay_router.structured_output.spec import GrammarRefusal
from testing.checkpoints import EOS_ID, build_tokenizer
from testing.grammars import LocalMatchers, RejectedError
from tests.router.harness import AGENT_TEMPLATE, CHAT, write_model_folder


class LocalService(GrammarService):
    def report_progress(self, subject):
        pass


def _write_agent(folder, markers_are):
    write_model_folder(folder)
    tokenizer = build_tokenizer()
    tokenizer.chat_template = AGENT_TEMPLATE
    if markers_are != "text":
        markers = sorted({"<think>", "</think>", *(m for f in TOOL_FORMATS.values() for m in f.markers)})
        tokenizer.add_tokens(markers, special_tokens=markers_are == "special")
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"vocab_size": len(tokenizer), "eos_token_id": EOS_ID}))


class Model:
    def __init__(self, folder, markers_are=None):
        """Without `markers_are`, the folder already holds a model."""
        if markers_are:
            _write_agent(folder, markers_are)
        self.served = load_served_model(RouterConfig(ModelSource("m", folder, ""), "m", ()))
        self.grammars, tokenizer = LocalMatchers(folder, self.served.vocab_size), self.served.tokenizer
        closing = (text for text in tokenizer.vocabulary.added_ids if re.search(r'/|"|end|\w\|>$', text))
        texts = ['"', "]", "}", "@", "z", *closing]
        self._closers = {tokenizer.encode(text, add_special_tokens=False)[0] for text in texts}

    def prompt(self, parser=None, input_grammars=None, **fields):
        served = dataclasses.replace(self.served, tool_format=TOOL_FORMATS.get(parser))
        body = convert_body({"messages": CHAT} | fields, ChatBody)
        if input_grammars:
            body = RestrictedChatBody(**asdict(body), allowed_tools=None, input_grammars=input_grammars)
        job = make_job("id", body, served, Room(9999, 9999))
        if job.uncompiled is None:
            return job
        if isinstance(grammar := LocalService().compile(job.uncompiled), GrammarRefusal):
            raise RequestError(400, grammar.message)
        return job.with_grammar(grammar)

    def accepts(self, text, **fields):
        token_ids = self.served.tokenizer.encode(text, add_special_tokens=False)
        try:
            matcher = self.grammars.start(self.prompt(**fields).requests[0].params.grammar, token_ids)
        except RejectedError:
            return False
        return EOS_ID in matcher.allowed()

    def read(self, text, **fields):
        log = ChoiceLog(self.served.tokenizer.encode(text, add_special_tokens=False), [], "stop")
        return _read(log, self.prompt(**fields))[0]

    def random_answer(self, prompt, rng, phrases=("</parameter>",)):
        """Tokens that close something are favoured, so that it soon ends. `phrases` are tried often."""
        matcher, log = self.grammars.start(prompt.requests[0].params.grammar, []), ChoiceLog()
        planned, syntax = [], prompt.text_options[0].syntax
        if syntax and syntax.think_tags == HARMONY_TAGS:  # in which reasoning cannot be turned off
            phrases = [*phrases, HARMONY_TAGS.end]
        while not log.finish_reason:
            allowed = matcher.allowed()
            closers = sorted(self._closers.intersection(allowed))
            if not planned and rng.random() < min(0.6, 0.1 * len(phrases)):
                phrase = phrases[0] if len(phrases) == 1 else rng.choice(phrases)
                planned = self.served.tokenizer.encode(phrase, add_special_tokens=False)
            if planned and planned[0] in allowed:
                log.token_ids.append(planned.pop(0))
            else:
                planned = []
                log.token_ids.append(rng.choice(closers if closers and rng.random() < 0.3 else allowed))
            assert len(log.token_ids) < 5000
            if log.token_ids[-1] in prompt.requests[0].params.stop_token_ids:
                log.finish_reason = "stop"
            else:
                matcher.advance(log.token_ids[-1])
            assert matcher.error is None
        return _read(log, prompt)


def _read(log, prompt):
    delta = OutputProcessor(0, log, prompt.text_options[0]).advance(len(log.token_ids))
    return MessageBuilder("id", 0).gather(delta.all_events()), delta.finish


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": schema}}}


def as_tool(schema, *, strict=True, name="edit"):
    tool = {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}
    return {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
