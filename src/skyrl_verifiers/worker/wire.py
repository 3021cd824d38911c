"""What a worker and its parent say to each other: a JSON object a line, on the worker's standard input and output.

The parent's first line names the environment's `modules`, the `roots` that the worker may reach, the settings of its
`sandbox`, and an `op`:

- `describe` answers with a `Description`. If `{"args", "parts"}` follows, that is answered by a header,
  a line for each task, and `{"end": true}`. If `{"args", "trial": true}` follows, the answer is a `TrialResult`.
  If `{"args", "extras": true}` follows, the answer is `{"baselines", "can_mutate"}`. Then each `{"payload", "seed"}` is
  answered by a mutated task or `{}`, and with a `"baseline"` by the episode that it plays.
- `serve` answers `{"ready": true}`. Then `{"id", "payload", "episodes"}` plays a task once for each episode id, and is
  answered by `{"id", "begun": true}` when its turn comes and then by `{"id", "outcomes"}`. `{"id", "cancel": true}`
  ends that work early. `{"ping": true}` is answered by `{"pong": true}`, from the event loop.

A worker that fails answers `{"error"}`. The worker exits when its input closes, so it cannot outlive its parent.
"""

import json
import os
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# The code of OpenAI's error for a full context, at which every Verifiers release ends the episode and scores it.
OUT_OF_TOKENS = "context_length_exceeded"
# The stop reason of an episode that reached the environment's own time limit.
TIMED_OUT = "timeout"

# A v1 trace drops a reply's id but keeps `usage.cost`, so that field carries the number of each model call. The unit
# is a power of two, which makes the trip exact, and so small that an environment which reads the cost sees none.
CALL_NUMBER_UNIT = 2.0**-60

# Classic Verifiers keeps a reply's id, which is this and the number.
CALL_PREFIX = "call-"

# The name under which an episode calls the policy: its id, and perhaps a conversation's number.
CONVERSATION_MARK = "."
MODEL_NAME = re.compile(rf"([0-9a-f]{{24}})({re.escape(CONVERSATION_MARK)}[0-9]{{1,9}})?")
MODEL_FIELD = re.compile(rb'"model":\s*"%b"' % MODEL_NAME.pattern.encode())
# Verifiers v1 sends the id of the trace, which tells the agents of an episode apart.
CONVERSATION_HEADER = "X-Session-ID"
# Where the gateway takes calls for the judge, and how such a call says which episode waits for it.
JUDGE_PATH, EPISODE_HEADER = "/judge", "X-Skyvf-Episode"

# Where it tells a worker what the policy has written in an episode.
REPLIES_PATH = "/replies"

GATEWAY_KEY_VARIABLE = "SKYVF_GATEWAY_API_KEY"
# For the garbage collectors of both sides. With hundreds of episodes in play, most objects outlive Python's default
# of 700, and are walked over again and again.
YOUNG_OBJECTS = 20_000
# How long a sound worker gets for its environment's clean-up and teardown, which may have sandboxes to delete.
TEARDOWN_SECONDS = 60

ALLOW_NETWORK = "SKYVF_ALLOW_NETWORK"
# The status of a command in a sandbox that was killed.
KILLED = 137
# Where a sandbox sees the Python packages that were installed for it.
SANDBOX_PACKAGES = "/opt/packages"
# A name with extras and versions. It cannot be an option, an address, or the name of a file.
PLAIN_REQUIREMENT = re.compile(
    r"(?!.*\.(whl|zip|tar|t?[gblx]z2?|zst|lzma|egg)\b)[a-z0-9][\w.-]*(\[[\w,-]+\])?( ?,? ?[<>=!~]=? ?\d[\w.*+]*)*",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class SplitArgument:
    """The argument with which an environment chooses its split."""

    name: str
    default: str | None
    choices: list[str]


@dataclass(frozen=True)
class Description:
    """What importing an environment shows, before any data is loaded."""

    module: str
    api: str
    verifiers: str
    split: SplitArgument | None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Description":
        return cls(**{**data, "split": data["split"] and SplitArgument(**data["split"])})


@dataclass(frozen=True)
class TrialResult:
    """How a task went when it was played against a scripted model."""

    problem: str | None = None
    tolerable: bool = False
    """Whether the Verifiers release would still do, if no other is without a problem."""
    worked_around: bool = False
    """Whether the worker makes up for the problem, so that there is nothing to warn of."""
    models: list[str] = field(default_factory=list)
    """The other models that the environment called."""
    misfits: int = 0
    """If it played without an error, but not as it was written: how many signs there are of another release."""


@dataclass(frozen=True)
class Fault:
    cause: str
    traceback: str | None = None


@dataclass(frozen=True)
class AgentOutcome:
    """One trainable agent's part in an episode."""

    name: str
    reward: float
    calls: list[int]
    """The numbers of the model calls that the environment kept."""
    metrics: dict[str, float] = field(default_factory=dict)
    cut_short: str | None = None
    """The stop reason, if a limit of the agent's own ended its play."""
    turn_rewards: list[float] = field(default_factory=list)
    """What each of `calls` earned, if the environment says."""
    reward_errors: dict[str, str] = field(default_factory=dict)
    """The classic reward functions that raised on its replies, and so scored 0, each with its error."""


@dataclass(frozen=True)
class Outcome:
    """How an episode went, as the environment saw it."""

    agents: list[AgentOutcome] = field(default_factory=list)
    error: str | None = None
    traceback: str | None = None
    fatal: bool = False
    """Whether only the user can cure the error, so that the run must stop."""
    in_scoring: bool = False
    """Whether the episode was played, and its scorer failed on every try. It is then not played again."""
    relative: bool = False
    """Whether its reward depends on the other episodes that it was played with."""
    rescored: list[Fault] = field(default_factory=list)
    """The scorer's failures after which the transcript was scored again."""
    judge_calls: list[dict[str, Any]] = field(default_factory=list)
    """The fields of each `JudgeCall`. The first of the episodes that were played together has those of them all."""
    host: int | None = None
    """The place in its group of the episode under whose id it called the model, which need not be its own."""
    dropped: bool = False
    """Whether the environment chose to give it no reward. That says nothing against the others of its group."""
    warnings: list[str] = field(default_factory=list)
    """For the user, who is shown each once."""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Outcome":
        agents = [AgentOutcome(**agent) for agent in data["agents"]]
        rescored = [Fault(**fault) for fault in data["rescored"]]
        return cls(**{**data, "agents": agents, "rescored": rescored})


def encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Channel:
    """The worker's end. It takes over standard input and output, so that an environment may print or read freely."""

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        self._writing = threading.Lock()
        self.hide: Callable[[str], str] = str
        """Applied to all that is sent, since a task or an error's text may quote a key."""
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(sys.stderr.fileno(), 1)

    def receive(self) -> dict[str, Any] | None:
        line = self._input.readline()
        return json.loads(line) if line.endswith(b"\n") else None

    def send(self, message: dict[str, Any]) -> None:
        with self._writing:
            self._output.write(self.hide(json.dumps(message)).encode() + b"\n")
            self._output.flush()
