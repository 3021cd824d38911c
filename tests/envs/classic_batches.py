"""A classic environment that replaces one of Verifiers' batch methods. Each task's answer says what that then does."""

import copy

import verifiers as vf
from datasets import Dataset

OLD = not hasattr(vf.Environment, "run_group")
KEPT, CLEANED = [], []


def length(completion, **kwargs):
    reply = completion[-1]["content"]
    if reply == "crash":
        raise ConnectionError("the scorer broke")
    return len(reply)


class Tidy(vf.Rubric):
    @getattr(vf, "cleanup", lambda handler: handler)
    async def note(self, state):
        CLEANED.append(state)


def as_records(result):
    if isinstance(result, list):
        return result
    columns = dict(result)
    if "outputs" in columns:
        return columns["outputs"]
    names = ("state", "reward", "completion")
    return [dict(zip(names, values, strict=True)) for values in zip(*map(columns.get, names), strict=True)]


def shaped_like(result, records):
    if isinstance(result, list):
        return records
    if "outputs" in dict(result):
        return {**result, "outputs": records}
    columns = {name: [record[name] for record in records] for name in ("state", "reward", "completion")}
    return result.model_copy(update=columns) if OLD else {**result, **columns}


async def ranking(usual, inputs, client, model, *args, **kwargs):
    """The best first, each with 100 more for every rollout that it beats."""
    plan = inputs[0]["answer"]
    if plan == "twice as many":
        inputs = Dataset.from_list(list(inputs) * 2) if OLD else inputs * 2
    if plan == "ask":
        chat = getattr(client, "client", client).chat
        await chat.completions.create(model=model, messages=[{"role": "user", "content": "A hint?"}])
    try:
        result = await usual(inputs, client, model, *args, **kwargs)
    except Exception:
        result = await usual(inputs, client, model, *args, **kwargs)
    records = sorted(map(copy.copy, as_records(result)), key=lambda record: -record["reward"])
    for beaten, record in enumerate(reversed(records)):
        record["reward"] = float("nan") if plan == "nan" else record["reward"] + 100 * beaten
    if plan == "twice as many":
        records = records[: len(records) // 2]
    if plan == "count":
        records[0]["reward"] = len(CLEANED)
    if plan == "repeat":
        records[-1] = records[0]
    if plan == "remember":
        KEPT[:] = records = KEPT or records
    return shaped_like(result, records)


def load_environment(method: str = "a_generate", grouped: bool = False):
    async def replacement(self, inputs, client, model, *args, **kwargs):
        return await ranking(getattr(super(own, self), method), inputs, client, model, *args, **kwargs)

    own = type("Ranking", (vf.SingleTurnEnv,), {method: replacement})
    rows = Dataset.from_list([{"question": f"Say {number}", "answer": "rank"} for number in range(10)])
    env = own(dataset=rows, rubric=Tidy(funcs=[length]))
    return vf.EnvGroup([env], env_names=["only"]) if grouped else env
