"""The pages of a response's input items."""

from collections.abc import Sequence

import msgspec

from kvrelay_router.api.responses.bodies import Item, Json
from kvrelay_router.api.responses.request import items_of
from kvrelay_router.errors import RequestError
from kvrelay_router.response_store.store import StoredTurn


def input_page(chain: Sequence[StoredTurn], after: str | None, limit: int, *, latest_first: bool) -> Json:
    """`chain` is the response and those before it. All that came before its own output is its input."""
    items = []
    for turn in reversed(chain):
        for index, item in enumerate(items_of(turn.input)):
            item.id = item.id or f"in_{turn.id.removeprefix('resp_')}_{index}"
            items.append(item)
        items += items_of(turn.output) if turn is not chain[0] else ()
    if latest_first:
        items.reverse()
    if after is not None:
        # The last of them, since a client may repeat an id, and its paging must end.
        positions = {item.id: position for position, item in enumerate(items)}
        if after not in positions:
            raise RequestError(
                400, f"after names {after[:100]!r}, which is not an input item.", param="after"
            )
        items = items[positions[after] + 1 :]
    page = items[:limit]
    return {
        "object": "list",
        "data": [_listed(item) for item in page],
        "first_id": page[0].id if page else None,
        "last_id": page[-1].id if page else None,
        "has_more": len(items) > limit,
    }


def _listed(item: Item) -> Json:
    listed = {"type": "message", "status": "completed"} | msgspec.to_builtins(item)
    is_output = item.role == "assistant"
    if isinstance(item.content, str):
        listed["content"] = [{"type": "output_text" if is_output else "input_text", "text": item.content}]
    for name in listed.keys() & {"content", "summary"}:
        parts = [{key: value for key, value in part.items() if value is not None} for part in listed[name]]
        listed[name] = [{"annotations": []} | part if is_output else part for part in parts]
    return listed
