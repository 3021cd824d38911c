import verifiers.v1 as vf
from pydantic import field_validator


class Data(vf.TaskData):
    word: str


class Say(vf.Task[Data]):
    @vf.reward
    async def checksum(self, trace: vf.Trace) -> float:
        return sum(map(ord, trace.last_reply)) % 10 / 10


class Config(vf.TasksetConfig):
    github_token: str | None = None

    @field_validator("github_token")
    @classmethod
    def _is_the_right_one(cls, token: str | None) -> str | None:
        assert token is None or token.endswith("-4821")
        return token


class Words(vf.Taskset[Say, Config]):
    def load(self):
        return [Say(Data(prompt=f"Say {word}", word=str(word)), self.config.task) for word in range(16)]


__all__ = ["Words"]
