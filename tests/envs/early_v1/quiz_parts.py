"""What the quizzes for Verifiers 0.2 and 0.3 share."""

import asyncio
import math
from collections import Counter

import verifiers.v1 as vf
from verifiers.v1.runtimes.prime import PrimeRuntime

SCORED = Counter()


class Question(vf.TaskData):
    kind: str = "plain"
    points: int = 0


class Scoring:
    """The last reply says how the scorer behaves."""

    @vf.reward(weight=2.0)
    async def earned(self, trace: vf.Trace, runtime: vf.Runtime) -> float:
        reply = trace.last_reply
        SCORED[trace.id] += 1
        if reply == "broken" or (reply == "blip" and SCORED[trace.id] == 1):
            raise ValueError("the scorer broke")
        if reply == "run":
            await asyncio.gather(runtime.run(["true"], {}), return_exceptions=True)
        seen = sum(message.content == "sum=5" for message in trace.tool_messages)
        return math.nan if reply == "nan" else self.data.points + seen + trace.num_turns / 10

    @vf.stop
    async def gave_up(self, trace: vf.Trace) -> bool:
        return trace.last_reply == "enough"


class Adder(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "calc"

    @vf.tool
    def add(self, a: int, b: int) -> str:
        """Add two numbers."""
        return f"sum={a + b}"


class QuizConfig(vf.TasksetConfig):
    remote: bool = False

    def adder(self):
        return Adder(vf.SharedToolsetConfig(runtime=vf.PrimeConfig() if self.remote else vf.SubprocessConfig()))


def questions(*kinds):
    for index, kind in enumerate(kinds):
        yield Question(idx=index, prompt=f"Question {index}", kind=kind, points=index)


def no_cloud(*args, **kwargs):
    raise RuntimeError("This would have gone to Prime's cloud.")


if __name__ == "__main__":
    Adder.run()
else:  # So that a test of the guards against the cloud reaches nothing when it fails.
    import prime_tunnel

    PrimeRuntime.start = prime_tunnel.Tunnel.__init__ = no_cloud
