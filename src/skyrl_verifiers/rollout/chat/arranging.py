"""Templates refuse some orders of messages, and drop others without a word. These steps say the same another way."""

from collections.abc import Callable, Iterator
from itertools import combinations, pairwise, takewhile

from skyrl_verifiers.types import Message

Step = Callable[[list[Message]], list[Message]]
INSTRUCTING = ("system", "developer")


def join_instructions(messages: list[Message]) -> list[Message]:
    opening = list(takewhile(lambda message: message["role"] in INSTRUCTING, messages))
    if not opening:
        return messages
    return [{"role": "system", "content": _joined(opening)}, *messages[len(opening) :]]


def later_instructions_from_user(messages: list[Message]) -> list[Message]:
    return messages[:1] + instructions_from_user(messages[1:])


def instructions_from_user(messages: list[Message]) -> list[Message]:
    return [{**message, "role": "user"} if message["role"] in INSTRUCTING else message for message in messages]


def user_first(messages: list[Message]) -> list[Message]:
    return [{"role": "user", "content": ""}, *messages] if messages[0]["role"] == "assistant" else messages


def join_neighbours(messages: list[Message]) -> list[Message]:
    joined = messages[:1]
    for previous, message in pairwise(messages):
        if previous["role"] == message["role"] != "tool" and not previous.get("tool_calls"):
            joined[-1] = {**message, "content": _joined([joined[-1], message])}
        else:
            joined.append(message)
    return joined


def one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Each call in a message of its own, followed by its result."""
    arranged: list[Message] = []
    rest = list(messages)
    while rest:
        message = rest.pop(0)
        if len(calls := message.get("tool_calls", ())) < 2:
            arranged.append(message)
            continue
        results = list(takewhile(lambda other: other["role"] == "tool", rest))
        del rest[: len(results)]
        places = {call.get("id"): place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        for place, call in enumerate(calls):
            first = message if place == 0 else {"role": "assistant", "content": ""}
            arranged += [{**first, "tool_calls": [call]}, *results[place : place + 1]]
        arranged += results[len(calls) :]
    return arranged


def text_before_calls(messages: list[Message]) -> list[Message]:
    arranged = []
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            arranged += [{"role": "assistant", "content": message["content"]}, {**message, "content": ""}]
        else:
            arranged.append(message)
    return arranged


STEPS: tuple[Step, ...] = (
    join_instructions,
    later_instructions_from_user,
    instructions_from_user,
    user_first,
    join_neighbours,
    one_call_at_a_time,
    text_before_calls,
)


def arrangements(messages: list[Message]) -> Iterator[tuple[tuple[Step, ...], list[Message]]]:
    """Each way to put the messages, and the steps that lead there. The least changed come first."""
    for count in range(len(STEPS) + 1):
        for steps in combinations(STEPS, count):
            arranged = messages
            for step in steps:
                before, arranged = arranged, step(arranged)
                if arranged == before:
                    break
            else:
                yield steps, arranged


def _joined(messages: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])
