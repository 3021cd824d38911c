"""A chat completion, put in the API to which the call came. The gateway and a trial's server both answer so."""

from collections.abc import Callable

from skyrl_verifiers.worker.apis import anthropic, responses
from skyrl_verifiers.worker.replies import Body, as_event_stream

MESSAGES, RESPONSES = "/messages", "/responses"


def answer(route: str, request: Body, completion: Body) -> Body | str:
    """Text is a stream of events."""
    stream: Callable[[Body], str]
    if route.endswith(MESSAGES):
        body, stream = anthropic.message(completion), anthropic.events
    elif route.endswith(RESPONSES):
        body, stream = responses.response(completion, request), responses.events
    else:
        body, stream = completion, as_event_stream
    return stream(body) if request.get("stream") else body
