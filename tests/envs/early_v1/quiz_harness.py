"""A harness of an environment's own for Verifiers 0.2, which streams."""

import verifiers.v1 as vf
from openai import AsyncOpenAI


class Streamer(vf.Harness[vf.HarnessConfig]):
    SUPPORTS_MCP = True

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls):
        messages = [{"role": "user", "content": trace.task.data.prompt}]
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            async for _ in await client.chat.completions.create(model="any", messages=messages, stream=True):
                pass
        return await runtime.run(["true"], {})


__all__ = ["Streamer"]
