"""OpenAI's client, made to check every reply and event against its own types."""

import openai

from testing.servers import wait_until


def client_of(router, key="unused"):
    return openai.OpenAI(
        base_url=f"{router.url}/v1", api_key=key, max_retries=0, timeout=120, _strict_response_validation=True
    )


def text_of(events, kind="output_text"):
    return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")


def ended(client, response_id):
    def poll():
        response = client.responses.retrieve(response_id)
        return response.status not in ("queued", "in_progress") and response

    return wait_until(poll, "the response to end")


def until_text(stream, length=1):
    """A stream's events, up to that much of its text. The stream stays open."""
    events = []
    while len(text_of(events)) < length:
        events.append(next(stream))
    return events


def check_whole(events, text):
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert text_of(events) == events[-1].response.output_text == text
    assert sum(event.type == "response.output_item.added" for event in events) == len(
        events[-1].response.output
    )
