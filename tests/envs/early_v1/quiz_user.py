"""What only Verifiers 0.2 has."""

import verifiers.v1 as vf
from quiz_parts import Question, Scoring


class Examiner(vf.User[vf.UserConfig]):
    async def respond(self, message: str) -> vf.Messages:
        return [vf.UserMessage(content="Go on. " * (500 if message == "flood" else 1))]


class Contest(Scoring, vf.Task[Question]):
    @vf.group_reward(weight=10.0)
    async def longest(self, traces: list[vf.Trace]) -> list[float]:
        most = max(len(trace.last_reply) for trace in traces)
        return [len(trace.last_reply) == most for trace in traces]


if __name__ == "__main__":
    Examiner.run()
