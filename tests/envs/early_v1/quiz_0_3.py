"""For Verifiers 0.3: a game of several turns, and a second agent that is not trained."""

import verifiers.v1 as vf
from quiz_parts import Question, QuizConfig, Scoring, questions


class Quiz(Scoring, vf.Task[Question]):
    pass


class Quizzes(vf.Taskset[Quiz, QuizConfig]):
    def load(self):
        return [Quiz(one, self.config.task) for one in questions("plain", "talk", "watched", "plain", "plain", "plain")]

    @classmethod
    def toolsets(cls, config):
        return [config.adder()]


class Seats(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()
    watcher: vf.AgentConfig = vf.AgentConfig()


class Exam(vf.Env[Seats]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as player:
            segment = await player.turn()
            while task.data.kind == "talk" and not segment.terminated:
                segment = await player.turn("Go on. " * (500 if player.trace.last_reply == "flood" else 1))
        if task.data.kind == "watched":
            agents.watcher.trainable = False
            await agents.watcher.run(task)


__all__ = ["Exam", "Quizzes"]
