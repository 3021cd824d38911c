"""Whether a run learned, in numbers and in plain words, for each environment and agent."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from skyrl_verifiers.errors import count
from skyrl_verifiers.estimates import FEWEST_CHANGED_TASKS, Gain, mean_of, paired_gain
from skyrl_verifiers.report.settings import read_settings
from skyrl_verifiers.report.sizes import Record, label, number
from skyrl_verifiers.report.teacher import with_teacher
from skyrl_verifiers.report.transcript import environment_name
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.held_out import HeldOut, read_held_out
from skyrl_verifiers.runs.rollouts import list_rollouts
from skyrl_verifiers.runs.summary import Summary
from skyrl_verifiers.runs.verdict import Verdict, held_out_gain, verdict_of

MINUS = "\N{MINUS SIGN}"
WARMED = " after the warm start"
ALONE = {
    Verdict.BETTER: "The model improved on held-out tasks{}.",
    Verdict.WORSE: "The model got worse on held-out tasks{}.",
    Verdict.NOISE: "The change on held-out tasks{} could be noise.",
    Verdict.SAME: "The held-out reward did not change{}.",
    Verdict.UNKNOWN: "There is no before and after to compare.",
}
AMONG = {
    Verdict.BETTER: "improved",
    Verdict.WORSE: "got worse",
    Verdict.NOISE: "showed no clear change",
    Verdict.SAME: "did not change",
    Verdict.UNKNOWN: "had no before and after",
}


def answers(before: HeldOut | None, after: HeldOut | None, warmed: bool) -> Iterator[Record]:
    """`warmed` says that `before` is of a warm-started model."""
    sides = [side for side in (before, after) if side]
    if not sides:
        sentence = "The run folder holds no evaluation. It needs validation tasks, and trainer.eval_interval above 0."
        yield {"environment": "", "agent": "", "verdict": Verdict.UNKNOWN, "sentence": sentence}
    for source in sorted({source for side in sides for source in side.failed}):
        agents = sorted({key[2] for side in sides for key in side.tasks if key[0] == source}) or [""]
        for agent in agents:
            names = {"environment": environment_name(source), "agent": label(agent) if len(agents) > 1 else ""}
            found = _paired(before, after, source, agent, warmed) if before and after else None
            answer = names | (
                found or {"verdict": Verdict.UNKNOWN, "sentence": _unpaired(before, after, source, agent, warmed)}
            )
            if after and not found and (rewards := after.rewards(source, agent)):
                mean = mean_of(rewards.values())
                answer["after"] = written(mean.mean, digits_for(mean.mean, mean.low, mean.high))
            yield answer


def run_answers(run: RunFolder, summary: Summary) -> list[Record]:
    """Of a run that has just ended. There are none unless it was evaluated before and after."""
    files = {file.step: file for file in list_rollouts(run.rollouts) if file.phase == "eval"}
    sides = [read_held_out(files[side.step]) for side in (summary.before, summary.after) if side and side.step in files]
    if len(sides) < 2:
        return []
    return with_teacher(list(answers(sides[0], sides[1], read_settings(run).warmed)), run)


def named_sentences(found: Sequence[Record], run: str = "") -> Iterator[str]:
    """For a terminal. Each says what it is about, unless it is the only one."""
    for answer in found:
        names = [run, answer["environment"], answer["agent"]] if len(found) > 1 else [run]
        about = ", ".join(filter(None, names))
        yield f"{about}: {answer['sentence']}" if about else answer["sentence"]


def headline(found: Sequence[Record], num_runs: int, warmed: bool) -> str:
    since = WARMED if warmed else ""
    if num_runs == 1 and found and "headline" in found[0]:
        return found[0]["headline"]
    if len(found) == 1:
        return ALONE[found[0]["verdict"]].format(since)
    if num_runs > 1:
        noun = "runs" if len(found) == num_runs else "results"
    else:
        environments = len({answer["environment"] for answer in found})
        noun = "environments" if environments == len(found) else "agents" if environments == 1 else "results"
    tally = Counter(answer["verdict"] for answer in found)
    if tally[Verdict.UNKNOWN] == len(found):
        return ALONE[Verdict.UNKNOWN]
    if len(tally) == 1:
        return f"{'Both' if len(found) == 2 else f'All {len(found)}'} {noun} {AMONG[found[0]['verdict']]}{since}."
    parts = [f"{tally[verdict]} {words}" for verdict, words in AMONG.items() if tally[verdict]]
    return f"Of {len(found)} {noun}, {listed(parts)}{since}."


def listed(items: Sequence[str]) -> str:
    *parts, last = items
    return f"{', '.join(parts)} and {last}" if parts else last


def _paired(before: HeldOut, after: HeldOut, source: str, agent: str, warmed: bool) -> Record | None:
    first, last = before.rewards(source, agent), after.rewards(source, agent)
    if (gain := held_out_gain(before, after, source, agent)) is None:
        return None
    reward = _figures(gain)
    answer: Record = {"verdict": reward["verdict"], "step": after.file.step, "reward": reward}
    sentences = [_sentence(gain, reward, after.file.step, warmed)]
    if solved := paired_gain(before.successes(source, agent), after.successes(source, agent), shares=True):
        answer["success"] = _figures(solved, shares=True)
        if verdict_of(solved) == Verdict.WORSE and verdict_of(gain) != Verdict.WORSE:
            sentences.append("But fewer tasks were solved, so check what the reward pays for.")
    if failed := before.failed[source] + after.failed[source]:
        sentences.append(f"{count(failed, 'episode')} failed and {'is' if failed == 1 else 'are'} left out.")
    if alone := len(first.keys() ^ last.keys()):
        sentences.append(f"{count(alone, 'task')} had a score on one side only.")
    return answer | {"sentence": " ".join(sentences)}


def _sentence(gain: Gain, shown: Record, step: int, warmed: bool) -> str:
    tasks, steps, since = gain.change.tasks, count(step, "step"), WARMED if warmed else ""
    where = f"On the same {tasks:,} held-out tasks" if tasks > 1 else "On the one held-out task"
    if verdict_of(gain) == Verdict.SAME:
        when = f"{WARMED}, and also" if warmed else " before and"
        return f"{where}, mean reward was {shown['before']}{when} after {steps}. No task's reward changed."
    verb = {Verdict.BETTER: "rose", Verdict.WORSE: "fell"}.get(verdict_of(gain), "went")
    interval = f" (95% interval {shown['interval']})" if shown["interval"] else ""
    opening = (
        f"{where}, mean reward {verb} from {shown['before']}{since} to {shown['after']} in {steps}, "
        f"a change of {shown['change']}{interval}."
    )
    changed = gain.better + gain.worse
    if not gain.could_be_noise:
        return f"{opening} That is unlikely to be noise."
    if changed < FEWEST_CHANGED_TASKS:
        return f"{opening} Only {count(changed, 'task')} changed, so this could be noise."
    return f"{opening} The interval includes zero, so this could be noise."


def _unpaired(before: HeldOut | None, after: HeldOut | None, source: str, agent: str, warmed: bool) -> str:
    sentences, at_first = [], WARMED.strip() if warmed else "before training"
    for side in (before, after):
        if side is None:
            continue
        when = f"after {count(side.file.step, 'step')}" if side.file.step else at_first
        if rewards := side.rewards(source, agent):
            mean = mean_of(rewards.values())
            digits = digits_for(mean.mean, mean.low, mean.high)
            ends = [written(end, digits) for end in (mean.low, mean.high) if end is not None]
            interval = f" (95% interval {' to '.join(ends)})" if ends else ""
            tasks = count(mean.tasks, "held-out task")
            sentences.append(f"On {tasks}, mean reward was {written(mean.mean, digits)} {when}{interval}.")
        elif side.failed.get(source):
            sentences.append(f"Nothing was scored {when}, when {count(side.failed[source], 'episode')} failed.")
    if before and after:
        paired = before.rewards(source, agent).keys() & after.rewards(source, agent).keys()
        cause = "Over half of an evaluation's episodes failed, so the rest are no fair sample to compare."
        return " ".join([*sentences, cause if paired else "No task has a score both before and after."])
    return " ".join([*sentences, f"The run folder holds no {'later' if before else 'earlier'} evaluation."])


def _figures(gain: Gain, shares: bool = False) -> Record:
    """Written out once, so that the sentence and the figures beside it agree. Shares are in percent."""
    change, scale, unit = gain.change, 100 if shares else 1, "%" if shares else ""
    digits = 1 if shares else digits_for(change.mean, change.low, change.high)
    most = 1 if shares else math.inf  # No share can change by more.
    low, high = (None if end is None else min(max(end, -most), most) for end in (change.low, change.high))
    ends = [written(end * scale, digits, "+") for end in (low, high) if end is not None]
    return {
        "verdict": verdict_of(gain),
        "before": written(gain.before.mean * scale, digits) + unit,
        "after": written(gain.after.mean * scale, digits) + unit,
        "change": written(change.mean * scale, digits, "+"),
        "interval": " to ".join(ends),
        "range": [number(low), number(change.mean), number(high)],
        "tasks": change.tasks,
        "better": gain.better,
        "worse": gain.worse,
    }


def digits_for(*values: float | None) -> int:
    """Two decimals, or as many as keep the largest value's first two digits and the others' signs."""
    sizes = [abs(value) for value in values if value] or [1.0]
    leading = -math.floor(math.log10(max(sizes)))
    return min(max(2, leading + 1, min(-math.floor(math.log10(min(sizes))), leading + 3)), 12)


def written(value: float, digits: int, sign: str = "") -> str:
    return f"{value:{sign}z,.{digits}f}".replace("-", MINUS)
