"""SkyRL starts every engine from one seed, so two that get the same prompts would draw the same replies."""

from typing import Any

from skyrl.backends.skyrl_train.inference_servers.base import (
    InferenceEngineInput,
    InferenceEngineInterface,
    InferenceEngineOutput,
)

from skyrl_verifiers.backends.seeds import Seeds


class SeededClient:
    """SkyRL's inference client for calls of one prompt. Each gets its own seed, whichever engine it is routed to."""

    def __init__(self, client: InferenceEngineInterface, run_seed: int) -> None:
        self._client, self._seeds = client, Seeds(run_seed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def generate(self, input_batch: InferenceEngineInput, model: str | None = None) -> InferenceEngineOutput:
        (prompt,), (session,) = input_batch["prompt_token_ids"], input_batch["session_ids"]
        # A session's name holds its epoch. The weights' version is left out, since a resumed run counts it anew.
        params = {"seed": self._seeds.draw(session, prompt), **input_batch["sampling_params"]}
        return await self._client.generate({**input_batch, "sampling_params": params}, model=model)

    async def finish_session(self, session_id: str) -> None:
        self._seeds.forget(session_id)
        await self._client.finish_session(session_id)
