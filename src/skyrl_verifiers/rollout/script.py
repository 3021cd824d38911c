"""A policy that gives replies which were written beforehand."""

from collections.abc import Mapping

from skyrl_verifiers.rollout.policy import ContextFull, ModelCall, PromptRules, Sample, SamplingSettings, TokenPolicy
from skyrl_verifiers.types import Prompt

Script = list[list[int]]
"""A reply for each turn, as ids."""


class ScriptPolicy(TokenPolicy):
    """`scripts` has one for each episode's name. An episode that outlasts its script is scored as it stands."""

    def __init__(self, rules: PromptRules, params: SamplingSettings, scripts: Mapping[str, Script]) -> None:
        super().__init__(rules, params)
        self._scripts = scripts

    async def sample(self, prompt: Prompt, params: SamplingSettings, call: ModelCall) -> Sample:
        script, tokenizer, ends = self._scripts[call.episode], self.rules.chat.tokenizer, params["stop_token_ids"]
        if call.number > len(script):
            raise ContextFull
        ids = script[call.number - 1]
        # The template may have opened a thought, which is no reply.
        thinking = str(tokenizer.decode(prompt.token_ids[-4:])).rstrip().endswith("<think>")
        if thinking and "</think>" not in tokenizer.decode(ids):
            ids = tokenizer.encode("</think>", add_special_tokens=False) + ids
        if not (ids and ids[-1] in ends):
            ids = [*ids, tokenizer.eos_token_id if tokenizer.eos_token_id in ends else ends[0]]
        # It keeps to the limit that a model would have.
        kept = ids[: params["max_tokens"]]
        return kept, [0.0] * len(kept), "stop" if kept == ids else "length"
