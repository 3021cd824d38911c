"""SkyRL starts all its engines from one seed, so each request brings its own."""

from skyrl_verifiers.backends.ray.seeded import SeededClient


class Echo:
    model_name = "base"

    async def generate(self, input_batch, model=None):
        return input_batch["sampling_params"]["seed"]

    async def finish_session(self, session_id):
        pass


async def seeds(run_seed, sessions, **params):
    client = SeededClient(Echo(), run_seed)
    calls = ({"prompt_token_ids": [[1, 2]], "session_ids": [name], "sampling_params": params} for name in sessions)
    return [await client.generate(call) for call in calls]


async def test_equal_prompts_get_distinct_seeds_that_do_not_depend_on_their_order():
    first = await seeds(0, ["0.1_0", "0.1_1", "1.1_0", "0.1_0"])
    assert len(set(first)) == 4
    assert await seeds(0, ["1.1_0", "0.1_1", "0.1_0"]) == first[2::-1]
    assert set(first).isdisjoint(await seeds(1, ["0.1_0", "0.1_1"]))


async def test_a_seed_that_is_given_is_kept_and_the_client_shows_through():
    assert await seeds(0, ["a"], seed=7) == [7]
    assert SeededClient(Echo(), 0).model_name == "base"
