"""A v1 environment whose tool returns a file name that is not UTF-8."""

import verifiers.v1 as vf


class Files(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "files"

    @vf.tool
    def name(self) -> str:
        """Name a file."""
        return b"caf\xe9.txt".decode(errors="surrogateescape")


class Task(vf.Task[vf.TaskData]):
    @vf.reward
    async def closed(self, trace: vf.Trace) -> float:
        return float(trace.last_reply.endswith("</guess>"))


class Tasks(vf.Taskset[Task, vf.TasksetConfig]):
    def load(self):
        return [Task(vf.TaskData(prompt="Guess."), self.config.task)]

    @classmethod
    def toolsets(cls, config):
        return [Files(vf.SharedToolsetConfig())]


__all__ = ["Tasks"]

if __name__ == "__main__":
    Files.run()
