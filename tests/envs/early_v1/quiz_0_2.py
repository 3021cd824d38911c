"""For Verifiers 0.2: a simulated user and a reward that compares episodes. Later releases can import it."""

import verifiers.v1 as vf
from quiz_parts import Adder, Question, QuizConfig, Scoring, questions


class Quiz(Scoring, vf.Task[Question]):
    tools = (Adder,)

    def server_config(self, server):
        """Release 0.2.1 cannot tell where such a server runs, and would open a tunnel."""

    def tool_servers(self):
        return []  # The taskset's serves all episodes, which is quicker.

    def user_server(self):
        from quiz_user import Examiner

        return Examiner(vf.UserConfig()) if self.data.kind == "talk" else None


class Quizzes(vf.Taskset[Quiz, QuizConfig]):
    tools = (Adder,)

    def load(self):
        from quiz_user import Contest

        kinds = ["plain", "talk", "contest", "plain", "plain", "plain"]
        return [(Contest if one.kind == "contest" else Quiz)(one, self.config.task) for one in questions(*kinds)]

    def tool_servers(self):
        return [self.config.adder()]


__all__ = ["Quizzes"]
