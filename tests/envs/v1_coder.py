"""A v1 environment with a file that the policy can reach through a shell, or through a tool that runs code."""

import subprocess

import verifiers.v1 as vf


class Shell(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "shell"

    @vf.tool
    def execute(self, command: str) -> str:
        """Run a command."""
        return subprocess.run(command, shell=True, capture_output=True, text=True).stdout


class TaskConfig(vf.TaskConfig):
    tools: vf.ToolsetConfig | None = None
    own_runtime: bool = False
    grade: str = "cat out"


class Task(vf.Task[vf.TaskData, vf.State, TaskConfig]):
    async def setup(self, runtime: vf.Runtime) -> None:
        await runtime.write("given", b"42")

    @vf.reward
    async def copied(self, runtime: vf.Runtime) -> float:
        return 1.0 if (await runtime.run(["sh", "-c", self.config.grade], {})).stdout == "42" else 0.25

    @classmethod
    def toolsets(cls, config):
        tools = vf.ToolsetConfig(runtime=vf.PrimeConfig()) if config.own_runtime else config.tools
        return [Shell(tools)] if tools else []


class Config(vf.TasksetConfig):
    task: TaskConfig = TaskConfig()


class Tasks(vf.Taskset[Task, Config]):
    def load(self):
        return [Task(vf.TaskData(prompt="Copy the file."), self.config.task)]


__all__ = ["Tasks"]

if __name__ == "__main__":
    Shell.run()
