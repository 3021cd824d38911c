"""A classic environment that names its providers in its code, and hides their every error."""

import asyncio
import os

import openai
import verifiers as vf
from datasets import Dataset


def asked(text):
    return {"model": "their-model", "messages": [{"role": "user", "content": text}]}


def load_environment(url: str = "https://provider.invalid/v1"):
    judge = openai.OpenAI(base_url=url, api_key=os.environ["OPENROUTER_API_KEY"], max_retries=0)
    user = openai.AsyncOpenAI(base_url=url, max_retries=0)

    def grade(reply):
        try:
            return float(judge.chat.completions.create(**asked(f"grade {reply}")).choices[0].message.content)
        except Exception:
            return 0.0

    async def graded(completion, state, **kwargs):
        reply = completion[-1]["content"]
        if "grade" not in state or "cached" not in reply:
            state["grade"] = await asyncio.get_running_loop().run_in_executor(None, grade, reply)
        return state["grade"]

    class Talk(vf.MultiTurnEnv):
        async def env_response(self, messages, state, **kwargs):
            try:
                answer = await user.chat.completions.create(**asked(f"answer {messages[-1]['content']}"))
                return [{"role": "user", "content": answer.choices[0].message.content}]
            except Exception:
                return [{"role": "user", "content": "Hm."}]

    rows = Dataset.from_list([{"question": f"Question {number}", "answer": ""} for number in range(8)])
    return Talk(dataset=rows, rubric=vf.Rubric(funcs=[graded]), max_turns=2)
