"""A generator wired to the scripted engine and the `scenarios` environment."""

import json
from contextlib import asynccontextmanager

import psutil
from skyrl.train.config import GeneratorConfig
from skyrl.train.generators.base import BatchMetadata, TrajectoryID
from skyrl.train.utils.trainer_utils import validate_generator_output

from skyrl_verifiers import RolloutOptions, VerifiersGenerator
from skyrl_verifiers.rollout.engine import Engine
from support.engine import ScriptedEngine, sampled_tokens, trained_tokens
from support.packages import running

WINDOW = 400


def workers():
    children = running(psutil.Process().children(recursive=True))
    return [child for child in children if "launch.py" in " ".join(child.cmdline()[:3])]


async def engine_policy(client, chat, params, max_input=None, **options):
    cfg = GeneratorConfig(max_input_length=max_input or 10**6)
    return await Engine(client, "base", chat, cfg, RolloutOptions(**options)).policy(overrides=params)


class Rig:
    def __init__(self, generator, engine, client, environment):
        self.generator, self.engine, self.client, self.environment = generator, engine, client, environment
        self.cfg = generator.generator_cfg

    def batch(self, tasks, params=None, args=None, phase="train"):
        """`tasks` maps a session, `<uid>_<repetition>`, to the fields of its task."""
        shared = {"environment": self.environment.id, "env_args": json.dumps(args or {})}
        payloads = [json.dumps({"prompt": "Hello", **fields}) for fields in tasks.values()]
        return {
            "prompts": [[{"role": "user", "content": "not used"}]] * len(tasks),
            "env_classes": ["scenarios"] * len(tasks),
            "env_extras": [
                {"data_source": "verifiers/scenarios", "verifiers": {**shared, "task_id": "id", "payload": payload}}
                for payload in payloads
            ],
            "sampling_params": params,
            "trajectory_ids": [TrajectoryID(name.split("_")[0], int(name.split("_")[1])) for name in tasks],
            "batch_metadata": BatchMetadata(1, phase),
        }

    async def generate(self, tasks, scripts=None, **batch_options):
        self.engine.play(scripts or {})
        output = await self.generator.generate(self.batch(tasks, **batch_options))
        validate_generator_output(len(tasks), output, step_wise=self.cfg.step_wise_trajectories)
        return output

    def assert_exact(self, output):
        """Every token that was sampled is trained once, in its true context, and no other is."""
        assert trained_tokens(output) == sampled_tokens(self.engine.calls)
        assert all(mask[-1] == 1 for mask in output["loss_masks"])

    def text(self, output, row=0):
        return self.engine.tokenizer.decode(output["prompt_token_ids"][row] + output["response_ids"][row])


@asynccontextmanager
async def rig_for(tokenizer, environment, cfg=None, client_options=None, **options):
    engine = ScriptedEngine(tokenizer, WINDOW)
    async with engine.client(**(client_options or {})) as client:
        generator = VerifiersGenerator(cfg or GeneratorConfig(), client, tokenizer, "base", RolloutOptions(**options))
        try:
            yield Rig(generator, engine, client, environment)
        finally:
            await generator.aclose()
