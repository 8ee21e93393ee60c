"""What a chat template is given, and the changes to it that several families need."""

import itertools
from typing import Any, NamedTuple

Turn = dict[str, Any]  # a message, as a template gets it


class Chat(NamedTuple):
    turns: list[Turn]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]


def developer_as_system(chat: Chat) -> Chat:
    turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in chat.turns]
    return chat._replace(turns=turns)


def results_in_call_order(chat: Chat) -> Chat:
    """For a format in which only its place says which call a result answers."""
    turns: list[Turn] = []
    for are_results, run in itertools.groupby(chat.turns, lambda turn: turn["role"] == "tool"):
        if are_results and turns:
            places = {call["id"]: place for place, call in enumerate(turns[-1].get("tool_calls", ()))}
            turns += sorted(run, key=lambda turn: places.get(turn.get("tool_call_id"), len(places)))
        else:
            turns += run
    return chat._replace(turns=turns)


def as_dict(value: Any) -> dict[str, Any]:
    """A client's schema may have anything anywhere."""
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
