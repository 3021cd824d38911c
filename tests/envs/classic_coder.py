"""Classic environments that run the policy's code in Prime's sandboxes, in each of the ways that there are."""

import asyncio
import json
import tempfile

import verifiers as vf
from datasets import Dataset
from prime_sandboxes import APIClient, AsyncSandboxClient, CreateSandboxRequest, SandboxClient

ROWS = Dataset.from_list([{"question": "Go.", "answer": "42"}])


def field(message, name):
    return message.get(name) if isinstance(message, dict) else getattr(message, name)


def shown(completion, answer, **kwargs):
    """1 if a tool has shown the answer on a line of its own, and otherwise 0.25."""
    results = [field(message, "content") for message in completion if field(message, "role") == "tool"]
    return 1.0 if answer in "\n".join(results).splitlines() else 0.25


class Direct(vf.SingleTurnEnv):
    """It runs the reply while it scores, swallows every error, and deletes nothing."""

    async def setup_state(self, state, **kwargs):
        request = CreateSandboxRequest(name="mine", docker_image="python:3.11-slim", start_command="sleep 60")
        create = SandboxClient(APIClient()).create
        state["box"] = (await asyncio.get_running_loop().run_in_executor(None, create, request)).id
        state["prepare"] = self.prepare
        return state


async def ran(completion, state, answer, **kwargs):
    try:
        async with AsyncSandboxClient() as client:
            with tempfile.NamedTemporaryFile("w") as file:
                print(field(completion[-1], "content"), file=file, flush=True)
                await client.upload_file(state["box"], "/app/reply.sh", file.name)
            await client.wait_for_creation(state["box"], max_attempts=3)
            await client.execute_command(state["box"], "pip install -q six")
            await client.execute_command(state["box"], state["prepare"])
            result = await client.execute_command(state["box"], "sh reply.sh", working_dir="/app")
        return float(result.stdout.strip() == answer)
    except Exception:
        return 0.0


def mixed_in():
    from verifiers.envs.experimental.sandbox_mixin import SandboxMixin

    class Mixed(SandboxMixin, vf.SingleTurnEnv):
        async def setup_state(self, state, **kwargs):
            await self.create_sandbox(state, CreateSandboxRequest(name="mixed", docker_image="python:3.11-slim"))
            await self.upload_bundle(state["sandbox_id"], {"given.json": json.dumps(42)}, "/task")
            return state

    async def wrote(completion, state, answer):
        await env.run_background_job(state, field(completion[-1], "content"), timeout=20, working_dir="/task")
        return float(await env.read_file(state["sandbox_id"], "/task/out") == answer)

    env = Mixed(dataset=ROWS, rubric=vf.Rubric(funcs=[wrote]))
    env.init_sandbox_client()
    return env


def load_environment(kind="shell", **options):
    if kind == "mixin":
        return mixed_in()
    if kind == "direct":
        env = Direct(dataset=ROWS, rubric=vf.Rubric(funcs=[ran]))
        env.prepare = " ".join(options.get("prepare", ["true"]))
        return env
    base = {"python": vf.PythonEnv, "shell": vf.SandboxEnv}[kind]
    return base(dataset=ROWS, rubric=vf.Rubric(funcs=[shown]), max_turns=4, **options)
