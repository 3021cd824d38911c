"""Sample a batch of replies side by side, with a KV cache."""

from collections import defaultdict
from concurrent.futures import InvalidStateError
from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.backends.local.cache import BatchCache, Pasts
from skyrl_verifiers.backends.local.network import LanguageModel
from skyrl_verifiers.backends.local.prefill import BatchPrompt, prefill_padded, prefill_shared, prompt_mask
from skyrl_verifiers.backends.local.sampling import Stream, choose


class Decoder:
    def __init__(
        self, policy: LanguageModel, tokenizer: PreTrainedTokenizerBase, processed_logprobs: bool, pasts: Pasts
    ) -> None:
        self._policy, self._tokenizer, self._processed_logprobs = policy, tokenizer, processed_logprobs
        self._device, self._pasts = policy.compute.device, pasts

    @torch.no_grad()
    def run(self, streams: list[Stream]) -> None:
        """Sample until every stream has a finish reason. Another thread may cancel one to drop its stream."""
        self._policy.eval()
        deepest = self._policy.deepest_tree
        shareable = [deepest is None or len(stream.prompt) + stream.room <= deepest for stream in streams]
        with self._policy.compute.autocast():
            if together := [stream for stream, ok in zip(streams, shareable, strict=True) if ok]:
                self._decode(together, *self._prefill(together))
            if apart := [stream for stream, ok in zip(streams, shareable, strict=True) if not ok]:
                prompts = list({tuple(stream.prompt): stream.prompt for stream in apart}.values())
                self._decode(apart, prompts, *prefill_padded(self._policy, prompts))

    def _prefill(self, streams: list[Stream]) -> tuple[list[list[int]], torch.Tensor, BatchCache]:
        by_prompt: dict[tuple[int, ...], BatchPrompt] = {}
        for stream in streams:
            opening = BatchPrompt(stream.prompt, self._pasts.recall(stream.session, stream.prompt))
            if opening.fresh < by_prompt.setdefault(key := tuple(stream.prompt), opening).fresh:
                by_prompt[key] = opening
        openings, room = sorted(by_prompt.values(), key=lambda one: one.order), max(one.room for one in streams)
        self._pasts.make_way(len(streams) * (max(map(len, by_prompt)) + room))
        return [opening.prompt for opening in openings], *prefill_shared(self._policy, openings, len(streams), room)

    def _decode(self, live: list[Stream], prompts: list[list[int]], logits: torch.Tensor, cache: Any) -> None:
        """Streams whose prompts and replies are the same so far share a row of the batch."""
        mask = prompt_mask(prompts, self._device)
        behind = torch.tensor([[self._lag(prompt)] for prompt in prompts], device=self._device)
        first = {tuple(prompt): row for row, prompt in enumerate(prompts)}
        rows = [first[tuple(stream.prompt)] for stream in live]
        while True:
            self._append(live, rows, choose(logits[rows], live, self._processed_logprobs), cache)
            going = [(stream, row) for stream, row in zip(live, rows, strict=True) if not stream.finish_reason.done()]
            if not going:
                return
            branches = _seated(list(dict.fromkeys((row, stream.tokens[-1]) for stream, row in going)))
            seats = {branch: row for row, branch in enumerate(branches)}
            live, rows = [stream for stream, _ in going], [seats[row, stream.tokens[-1]] for stream, row in going]
            if (parents := [row for row, _ in branches]) != list(range(len(mask))):
                cache.reorder_cache(torch.tensor(parents, device=self._device))
                mask, behind = mask[parents], behind[parents]
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            output = self._policy.model(
                input_ids=torch.tensor([[token] for _, token in branches], device=self._device),
                position_ids=mask.sum(-1, keepdim=True) - 1 - behind,
                attention_mask=mask,
                past_key_values=cache,
                use_cache=True,
            )
            logits = output.logits[:, -1].float()

    def _lag(self, prompt: list[int]) -> int:
        """By how much the position after a prompt is less than its length."""
        sight = self._policy.sight
        return len(prompt) - 1 - int(sight.positions(prompt).max()) if sight and sight.has_own_positions else 0

    def _append(self, live: list[Stream], rows: list[int], chosen: list[tuple[int, float]], cache: Any) -> None:
        ended: dict[int, list[tuple[Stream, str]]] = defaultdict(list)
        for stream, row, (token, logprob) in zip(live, rows, chosen, strict=True):
            stream.tokens.append(token)
            stream.logprobs.append(logprob)
            if token in stream.stop_ids or self._ends_in_stop_string(stream):
                ended[row].append((stream, "stop"))
            elif len(stream.tokens) == stream.room:
                ended[row].append((stream, "length"))
        for row, endings in ended.items():
            # Before the reply is given, since its session may end at once. Nothing is kept for a model that sees
            # images, as their features and positions are worked out from a whole prompt.
            if not self._policy.sight and isinstance(cache, BatchCache):
                sessions = [one.session for one, _ in endings if one.session and not one.finish_reason.done()]
                self._pasts.keep(sessions, endings[0][0].prompt + endings[0][0].tokens[:-1], cache, row)
            for stream, reason in endings:
                with suppress(InvalidStateError):  # It has just been cancelled.
                    stream.finish_reason.set_result(reason)

    def _ends_in_stop_string(self, stream: Stream) -> bool:
        stops = stream.params.stop
        if not stops or len(stream.tokens) <= stream.params.min_tokens:
            return False
        # A token is at least a byte, so this many hold any stop string that the last one completed.
        reach = max(len(stop.encode()) for stop in stops) + 1
        text = self._tokenizer.decode(stream.tokens[-reach:], skip_special_tokens=True)
        return any(stop in text for stop in stops)


def _seated(branches: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Pairs of a row and its next token, in the order that leaves the most rows where they are."""
    staying = {branch[0]: branch for branch in branches if branch[0] < len(branches)}
    moving = (branch for branch in branches if staying.get(branch[0]) != branch)
    return [staying.get(row) or next(moving) for row in range(len(branches))]
