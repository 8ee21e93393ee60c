"""What a family's chat template needs to give the prompt that its model was trained on.

Each adapter does what the publisher's own code does before the template runs, or in its place.
"""

from collections.abc import Callable

from kvrelay_router.inputs.adapters import harmony, kimi
from kvrelay_router.inputs.adapters.chat import Chat, Turn, developer_as_system, results_in_call_order
from kvrelay_router.inputs.adapters.harmony import mended

__all__ = ["Chat", "Turn", "adapters_for", "mended"]

Adapter = Callable[[Chat], Chat]


def _text_before_calls(chat: Chat) -> Chat:
    """Gemma 4's template would put a message's text after its calls' results, and end the turn there."""
    turns = []
    for turn in chat.turns:
        if "tool_calls" in turn and turn["content"].strip():
            turns.append({key: value for key, value in turn.items() if key != "tool_calls"})
            turn = {"role": turn["role"], "content": "", "tool_calls": turn["tool_calls"]}
        turns.append(turn)
    return chat._replace(turns=turns)


def _effort_as_switches(chat: Chat) -> Chat:
    """Nemotron 3 Super has a switch for low effort, and Ultra for medium."""
    effort = chat.variables.get("reasoning_effort")
    switches = {"low_effort": effort in ("minimal", "low"), "medium_effort": effort == "medium"}
    return chat._replace(variables=switches | chat.variables)


# By a string that only the family's templates contain.
_ADAPTERS: dict[str, tuple[Adapter, ...]] = {
    harmony.SIGN: (developer_as_system, harmony.adapt),
    "<|tool_call_argument_begin|>": (kimi.adapt,),
    "tools_ts_str": (kimi.declare_tools,),
    "<|tool_call>call:": (developer_as_system, _text_before_calls),
    "<tool_result>": (results_in_call_order,),  # DeepSeek-V4
    "{reasoning effort: ": (_effort_as_switches,),
}


def adapters_for(template: str) -> list[Adapter]:
    return [adapter for sign, adapters in _ADAPTERS.items() if sign in template for adapter in adapters]
