"""llguidance, set up alike in routers and workers. Only helper processes import this."""

import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

UNSATISFIABLE = "no text satisfies it"
_MAX_CAUSE_CHARS = 300

# A helper's budget bounds the work. The library's own limits on a step depend on the vocabulary and on the
# place in the output, so at their defaults a grammar that compiled could still fail part of the way through.
_LIMITS = LLParserLimits(
    max_items_in_row=10**6,
    initial_lexer_fuel=10**10,
    step_lexer_fuel=10**10,
    step_max_items=10**9,
    max_lexer_states=10**7,
    max_grammar_size=10**7,
    verbose_errors=False,
)


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """A matcher at the start of the grammar. Ask `matcher_problem` whether it can be used."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # a grammar that nothing satisfies fails only here
    return matcher


def matcher_problem(matcher: LLMatcher) -> str | None:
    if not matcher.is_error():
        return None
    text = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", matcher.get_error())
    cause = text.partition("\n")[0][:_MAX_CAUSE_CHARS].rstrip(".:")
    if detail := re.search(r"^error: (.*)", text, re.MULTILINE):  # of a regex, below a picture of its place
        cause += f": {detail[1][:_MAX_CAUSE_CHARS]}"
    return UNSATISFIABLE if cause.startswith(("NoExtension", "Unsatisfiable")) else cause


def warm_up(tokenizer: LLTokenizer) -> None:
    """Build llguidance's tables, and after a fork touch its pages, before a request waits for either."""
    schema = (
        '{"properties": {"a": {"type": "string", "maxLength": 9}, "b": {"type": "integer", "minimum": 1}}}'
    )
    compile_grammar(tokenizer, f'start: "[" %json {schema}')  # fixed text makes it run the tokenizer too
