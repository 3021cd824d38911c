"""Which rows of a step are trained on, with no model and no worker."""

from support.reports import played

from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.rollout.output import generator_output
from skyrl_verifiers.trainer.batch import build_batch, mini_batch_spans

# The third group has a lone survivor.
REWARDS = [[0.0, 1.0, "broke"], [0.5, 0.5, 0.5], [1.0, "broke", "broke"], [0.0, 0.2, 0.1]]
SPANS = "policy_mini_batch_boundaries"


def batch_of(rewards, *overrides):
    sizes = "trainer.train_batch_size=4", "trainer.policy_mini_batch_size=2", "generator.n_samples_per_prompt=3"
    cfg = resolve(compose_settings("any", None, None, [], [*sizes, *overrides]))
    episodes = [played(task, one, sample=n) for task, group in enumerate(rewards) for n, one in enumerate(group)]
    output = generator_output(episodes, 0, step_wise=False, mask_truncated=False)
    batch = build_batch(episodes, output, [episode.group for episode in episodes], cfg)
    return batch, mini_batch_spans(batch, {SPANS: [(0, 6), (6, 12)]}, cfg)[SPANS]


def test_failed_episodes_and_lone_survivors_are_left_out_of_their_mini_batches():
    batch, spans = batch_of(REWARDS)
    assert batch.rows == [0, 1, 3, 4, 5, 9, 10, 11]
    assert batch.scores == [row[-1] for row in batch.token_rewards] == [0, 1, 0.5, 0.5, 0.5, 0, 0.2, 0.1]
    assert spans == [(0, 5), (5, 8)]


def test_the_groups_that_a_filter_keeps_fill_a_mini_batch():
    batch, spans = batch_of(REWARDS, "filter=std", "filter.ratio=0.5")
    assert (batch.rows, batch.metrics["filter/num_kept"], spans) == ([0, 1, 9, 10, 11], 2, [(0, 5)])


def test_a_step_that_the_filter_empties_is_told_from_one_that_failed():
    filtered, _ = batch_of([[1.0] * 3] * 4, "filter=std", "filter.include_zero=false")
    failed, _ = batch_of([["broke"] * 3] * 4)
    assert (filtered.rows, filtered.trainable) == ([], True)
    assert (failed.rows, failed.trainable) == ([], False)
