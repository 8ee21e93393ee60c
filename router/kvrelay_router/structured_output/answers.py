"""Puts an answer's parts in order: its reasoning, its text and its calls. Constraints follow the reasoning.

`text` is the expression for the format that was asked for, if any, and `calls` for calls without an opener.
"""

from kvrelay_router.outputs.answer_parser import Reasoning
from kvrelay_router.outputs.tool_parsers.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, START
from kvrelay_router.structured_output.builder import GrammarBuilder
from kvrelay_router.structured_output.spec import GrammarSpec


def plain_answer(builder: GrammarBuilder, spec: GrammarSpec, text: str | None, calls: str | None) -> str:
    if (form := spec.tool_format) and calls:
        if spec.must_call:
            text = builder.opened(form, calls)
        elif text:
            text += " | " + builder.opened(form, calls)
        else:
            text = builder.text_or_calls(form, calls)
    if spec.reasoning is Reasoning.NONE:
        return f"({text})"
    thought = rf"{builder.text_through([spec.think_tags.end])} /\n{{1,2}}/?"
    if spec.reasoning is Reasoning.OPEN:
        return f"{thought} ({text})"
    opening = builder.sequence(spec.think_tags.start_parts)
    return rf'("\n"? {opening} {thought})? ({text})'  # GLM-4.5 begins with a line break


def harmony_answer(builder: GrammarBuilder, spec: GrammarSpec, text: str | None, calls: str | None) -> str:
    """Analysis, then a final message or a call. A preamble is text too, so only free text may have one."""
    onward = builder.sequence([START, "assistant"])
    final = text or builder.text_without(END)
    if spec.reasoning is Reasoning.NONE:  # the prompt ends inside the final message
        asides, calls = [], calls and f"{builder.sequence([END])} {onward} {calls}"
    else:
        asides = ["analysis"] if text or spec.must_call else ["analysis", "commentary"]
        constraint = builder.sequence([" ", CONSTRAIN, "json"])
        final = (
            f"{builder.sequence([CHANNEL, 'final'])} ({constraint})? {builder.sequence([MESSAGE])} {final}"
        )
    ways = [calls] if spec.must_call else [final, calls]
    body = f"{builder.text_through([END])} {onward}"
    messages = [f"({builder.sequence([CHANNEL, channel, MESSAGE])} {body})?" for channel in asides]
    return f"{' '.join(messages)} ({' | '.join(filter(None, ways))})"
