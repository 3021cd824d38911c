"""A v1 environment with an image in some prompts and in each observation, and a tool that gives one."""

import base64
import io

import verifiers.v1 as vf
from mcp.types import ImageContent
from PIL import Image


def square(shade: int) -> str:
    Image.new("RGB", (64, 32), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def shown(shade: int) -> vf.Messages:
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{square(shade)}"}}
    return [vf.UserMessage(content=[{"type": "text", "text": "Look:"}, part])]


class Camera(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "camera"

    @vf.tool
    def snap(self) -> ImageContent:
        """Take a picture."""
        return ImageContent(type="image", data=square(255), mimeType="image/png")


class Task(vf.Task[vf.TaskData]):
    @vf.reward
    async def length(self, trace: vf.Trace) -> float:
        return len(trace.last_reply) / 10


class Config(vf.TasksetConfig):
    camera: bool = False


class Tasks(vf.Taskset[Task, Config]):
    def load(self):
        return [Task(vf.TaskData(prompt=shown(n) if n % 2 else f"Task {n}"), self.config.task) for n in range(12)]

    @classmethod
    def toolsets(cls, config):
        return [Camera(vf.SharedToolsetConfig())] if config.camera else []


class EnvConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class Env(vf.Env[EnvConfig]):
    async def run(self, task: Task, agents: vf.Agents) -> None:
        async with agents.player.interaction(task) as player:
            await player.turn()
            for shade in () if isinstance(task.data.prompt, str) else (100, 200):
                await player.turn(shown(shade))


__all__ = ["Env", "Tasks"]

if __name__ == "__main__":
    Camera.run()
