"""The comparison of arms: which runs count, on which tasks, and what the ranking means in words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from skyrl_verifiers.errors import count
from skyrl_verifiers.estimates import FEWEST_CHANGED_TASKS
from skyrl_verifiers.report.answer import digits_for, listed, written
from skyrl_verifiers.report.arms import Arm, arms_of
from skyrl_verifiers.report.ranking import FEWEST_SEEDS, Lead, Ranking, Scores, rank
from skyrl_verifiers.report.settings import ENVIRONMENT_CODE, REWARD_CODE, SEED, ShownSettings
from skyrl_verifiers.report.sizes import Record, label, number, size, within
from skyrl_verifiers.report.transcript import environment_name
from skyrl_verifiers.runs.held_out import HeldOut
from skyrl_verifiers.runs.verdict import Verdict

UNFINISHED = {
    "running": "it is still running",
    "interrupted": "it was stopped before its end",
    "failed": "it failed",
    "dead": "it died before its end",
    "unknown": "it has not recorded an end",
}
# Besides the model, these decide what a held-out episode earns.
SCORING = (
    *("env.id", "env.args", "env.validation", "judge.", "generator.eval_sampling_params", "rollout.max_turns"),
    *(ENVIRONMENT_CODE, REWARD_CODE),
)
MOST_KEYS_NAMED = 4


@dataclass(frozen=True)
class Entrant:
    name: str
    status: str
    steps: int
    settings: ShownSettings
    last: HeldOut | None


@dataclass(frozen=True)
class Contest:
    """Of one environment and agent."""

    about: str
    scores: dict[int, Scores]
    """By arm. It is empty if the arms cannot be compared."""
    remark: str
    """Why they cannot, or what was left out."""


def compare(runs: Sequence[Entrant], room: int) -> Record:
    """There is no headline if all runs are of one arm. The results take about `room` bytes at most."""
    arms = arms_of([run.settings for run in runs], [run.name for run in runs])
    reasons = {place: reason for arm in arms for place, reason in _left_out(arm, runs)}
    counted = [[place for place in arm.runs if place not in reasons] for arm in arms]
    finals = {
        arm: [last for place in places if (last := runs[place].last)] for arm, places in enumerate(counted) if places
    }
    contests = list(_contests(finals)) if len(finals) > 1 or len(arms) == 1 else []
    comparisons = sum(math.comb(len(contest.scores), 2) for contest in contests)
    results = [_result(contest, arms, comparisons) for contest in contests]
    kept = within(results, max(room, size(results[:1])))
    notes = [f"{runs[place].name} is left out, as {reasons[place]}." for place in sorted(reasons)]
    if len(arms) > 1:
        notes += [f"{arm.name} has no run that counts, and is not ranked." for arm in _absent(arms, counted, runs)]
    if comparisons:
        notes += _cautions([arms[arm] for arm in finals], comparisons)
    if len(kept) < len(results):
        notes.append(f"There is room for {len(kept)} of the {len(results)} results.")
    return {
        "headline": _headline(results, arms, len(finals)) if len(arms) > 1 else None,
        "arms": [{"name": arm.name, "runs": arm.runs, "counted": own} for arm, own in zip(arms, counted, strict=True)],
        "results": kept,
        "notes": notes,
    }


def _left_out(arm: Arm, runs: Sequence[Entrant]) -> Iterator[tuple[int, str]]:
    """The runs that do not count, each with the reason."""
    seeds: dict[str | None, str] = {}
    for place in arm.runs:
        run = runs[place]
        seed = run.settings.values.get(SEED)
        if run.status == "unknown" and not run.settings.values and not run.last:
            yield place, "it ended before its first step"
        elif run.status in UNFINISHED:
            yield place, UNFINISHED[run.status]
        elif not run.settings.known:
            yield place, "its settings cannot be read"
        elif not run.last or run.last.file.step < run.steps:
            yield place, "it has no evaluation of its last step"
        elif failing := next(filter(run.last.mostly_failed, run.last.failed), None):
            yield place, f"over half of its last held-out episodes of {environment_name(failing)} failed"
        elif seed in seeds:  # The two would agree, and pass for a small spread.
            yield place, f"it repeats the settings and the seed of {seeds[seed]}"
        else:
            seeds[seed] = run.name


def _absent(arms: Sequence[Arm], counted: Sequence[list[int]], runs: Sequence[Entrant]) -> Iterator[Arm]:
    return (arm for arm, own in zip(arms, counted, strict=True) if not own and runs[arm.runs[0]].settings.known)


def _contests(finals: dict[int, list[HeldOut]]) -> Iterator[Contest]:
    everyone = [last for own in finals.values() for last in own]
    sources = sorted({source for last in everyone for source in last.asked})
    for source in sources:
        name = environment_name(source) if len(sources) > 1 else ""
        asked = [last.asked.get(source, set()) for last in everyone]
        if any(tasks != asked[0] for tasks in asked):
            shared, total = len(set.intersection(*asked)), len(set.union(*asked))
            remark = (
                f"The runs were scored on different held-out tasks, so they are not ranked. They all have {shared:,} "
                f"of the {count(total, 'task')}. They need the same validation file, and must leave out the same "
                "long prompts."
            )
            yield Contest(name, {}, remark)
            continue
        agents = sorted({key[2] for last in everyone for key in last.tasks if key[0] == source})
        for agent in agents:
            about = ", ".join(filter(None, [name, label(agent) if len(agents) > 1 else ""]))
            yield _contest(about, finals, source, agent, len(agents) > 1)


def _contest(about: str, finals: dict[int, list[HeldOut]], source: str, agent: str, partners: bool) -> Contest:
    rewards = {arm: [last.rewards(source, agent) for last in own] for arm, own in finals.items()}
    scored = [set(run) for own in rewards.values() for run in own]
    tasks, total = sorted(set.intersection(*scored)), len(set.union(*scored))
    if 2 * len(tasks) < total:
        return Contest(
            about, {}, f"Only {len(tasks):,} of {count(total, 'task')} have a score in every run, so none is ranked."
        )
    remarks = []
    if lost := total - len(tasks):
        remarks.append(f"That leaves out {count(lost, 'task')} that some run has no score for.")
    if partners:
        remarks.append("An agent's reward also depends on the other agents of its own run.")
    scores: dict[int, Scores] = {
        arm: [[fmean(run[task]) for task in tasks] for run in own] for arm, own in rewards.items()
    }
    return Contest(about, scores, " ".join(remarks))


def _result(contest: Contest, arms: Sequence[Arm], comparisons: int) -> Record:
    result: Record = {"about": contest.about, "first": None, "winner": None, "sentence": contest.remark, "rows": []}
    if not contest.scores:
        return result
    places, scores = list(contest.scores), list(contest.scores.values())
    ranking = rank(scores, comparisons)
    leads = ranking.leads.values()
    ends = [end for lead in leads for end in _range(lead)]
    digits = digits_for(*ends) if any(ends) else digits_for(*map(fmean, scores[ranking.first]))
    rows = []
    for arm in (ranking.first, *ranking.leads):
        seeds = [fmean(seed) for seed in scores[arm]]
        spread = f": {written(min(seeds), digits)} to {written(max(seeds), digits)}" if len(seeds) > 1 else ""
        row = {"arm": places[arm], "mean": written(fmean(seeds), digits), "seeds": [number(seed) for seed in seeds]}
        rows.append(row | {"spread": count(len(seeds), "seed") + spread} | _standing(ranking, arm, digits))
    names = [arms[arm].name for arm in places]
    sentence = _sentence(ranking, names, rows[0], len(scores[0][0]), digits)
    first = places[ranking.first]
    return result | {
        "first": first,
        "winner": first if ranking.decided else None,
        "few_seeds": all(lead.clear for lead in leads) and not ranking.decided,
        "sentence": " ".join(filter(None, [sentence, contest.remark, _about_seeds(scores, names)])),
        "rows": rows,
    }


def _range(lead: Lead) -> list[float | None]:
    if lead.margin is None:
        return [None, lead.mean, None]
    return [lead.mean - lead.margin, lead.mean, lead.mean + lead.margin]


def _interval(ends: Sequence[float | None], digits: int) -> str:
    low, _, high = ends
    return "" if low is None or high is None else f"{written(low, digits, '+')} to {written(high, digits, '+')}"


def _standing(ranking: Ranking, arm: int, digits: int) -> Record:
    """Against the first arm."""
    if not (lead := ranking.leads.get(arm)):
        verdict, words = (Verdict.BETTER, "best") if ranking.decided else (Verdict.SAME, "highest mean")
        return {"gap": "", "verdict": verdict, "standing": words if ranking.leads else ""}
    ends = [None if end is None else -end for end in reversed(_range(lead))]
    interval = _interval(ends, digits)
    if not lead.covers_seeds:
        verdict, words = Verdict.NOISE, "too few seeds to tell"
    else:
        verdict, words = (Verdict.WORSE, "behind") if lead.clear else (Verdict.NOISE, "could be as good")
    gap = written(-lead.mean, digits, "+") + (f" ({interval})" if interval else "")
    return {"gap": gap, "range": [number(end) for end in ends], "verdict": verdict, "standing": words}


def _sentence(ranking: Ranking, names: Sequence[str], first: Record, tasks: int, digits: int) -> str:
    where = f"On the same {tasks:,} held-out tasks" if tasks > 1 else "On the one held-out task"
    if not ranking.leads:
        return f"The runs are one arm. {where}, its mean reward is {first['mean']} ({first['spread']})."
    second, lead = next(iter(ranking.leads.items()))
    if not any(one.changed for one in ranking.leads.values()):
        return f"{where}, every arm has a mean reward of {first['mean']}. No task tells them apart."
    interval = _interval(_range(lead), digits)
    covers = "95% interval" if lead.covers_seeds else "95% interval for these trained models"
    opening = (
        f"{where}, {names[ranking.first]} has a mean reward of {first['mean']}, which is {written(lead.mean, digits)} "
        f"above {names[second]}{f' ({covers} {interval})' if interval else ''}."
    )
    close = {arm: one for arm, one in ranking.leads.items() if not one.clear}
    if not close:
        chance = "of seeds and tasks" if ranking.decided else "of tasks"
        whose = "That lead" if len(ranking.leads) == 1 else "Its lead over each other arm"
        return f"{opening} {whose} is unlikely to come from the choice {chance}."
    if second in close and lead.changed < FEWEST_CHANGED_TASKS:
        return f"{opening} They differ on only {count(lead.changed, 'task')}, so this could be noise."
    over = names[next(iter(close))] if len(close) == 1 else f"{len(close)} of the other arms"
    return f"{opening} {'That lead' if len(names) == 2 else f'Its lead over {over}'} could be noise."


def _about_seeds(scores: Sequence[Scores], names: Sequence[str]) -> str:
    few = {name: len(arm) for name, arm in zip(names, scores, strict=True) if len(arm) < FEWEST_SEEDS}
    if not few or len(names) == 1:
        return ""
    if len(few) == len(names) and len(set(few.values())) == 1:
        who = f"Each arm has {count(len(scores[0]), 'seed')}"
    else:
        who = listed([f"{name} has {count(seeds, 'seed')}" for name, seeds in few.items()])
    return (
        f"{who}, which cannot show whether a difference comes from the settings or from the luck of training. To name "
        f"the best, give each arm at least {FEWEST_SEEDS} values of {SEED}."
    )


def _cautions(arms: Sequence[Arm], comparisons: int) -> Iterator[str]:
    if comparisons > 1:
        yield f"The intervals are widened so that those of all {comparisons:,} pairs of arms hold at once."
    keys = [key for key in arms[0].traits if key.startswith(SCORING) and len({arm.traits[key] for arm in arms}) > 1]
    if keys:
        named = [f"the {key}" if " " in key else key for key in keys[:MOST_KEYS_NAMED]]
        more = [count(len(keys) - len(named), "more key")] * (len(keys) > len(named))
        yield (
            f"The arms differ in {listed(named + more)}. That can change how the held-out tasks are played or scored, "
            "so a higher reward need not mean a better model."
        )


def _headline(results: Sequence[Record], arms: Sequence[Arm], counted: int) -> str:
    ranked = [result for result in results if result["rows"]]
    if counted < 2:
        return "The arms are not ranked, as fewer than two have a run that counts."
    if not ranked:
        return "The arms are not ranked, as they were not scored on the same tasks."
    among = f"the {counted} arms that count" if counted < len(arms) else f"{counted} arms"
    winners = [result["winner"] for result in ranked if result["winner"] is not None]
    if len(set(winners)) > 1:
        return f"Which of {among} is best depends on the environment or the agent."
    if winners:
        share = "" if len(winners) == len(results) else f" in {len(winners)} of {len(results)} results"
        return f"{arms[winners[0]].name} is the {'better' if counted == 2 else 'best'} of {among}{share}."
    if all(result["few_seeds"] for result in ranked) and len({result["first"] for result in ranked}) == 1:
        return f"{arms[ranked[0]['first']].name} scored highest, but there are too few seeds to call it the best."
    return f"{'Neither' if counted == 2 else 'None'} of {among} is clearly the {'better' if counted == 2 else 'best'}."
