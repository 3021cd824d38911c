"""The `rollout.*` keys, which SkyRL's `GeneratorConfig` has no place for, and what rollouts refuse of that config."""

from dataclasses import dataclass, field
from typing import Any

from skyrl_verifiers.errors import UserError, did_you_mean, require_choice, require_positive

MAY_BE_ZERO = ("max_retries", "max_failed_share")
# vLLM ignores a key that it does not know, so a misspelt one would change nothing and say nothing.
SAMPLING_KEYS = frozenset(
    {
        *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "logprobs"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "allowed_token_ids"),
        *("bad_words", "stop", "stop_token_ids", "ignore_eos"),
        *("include_stop_str_in_output", "skip_special_tokens", "spaces_between_special_tokens"),
    }
)


SANDBOX_RUNTIMES = ("auto", "bubblewrap", "podman", "docker", "prime")


@dataclass(frozen=True)
class SandboxOptions:
    runtime: str = "auto"
    """What runs a sandbox: `bubblewrap`, `podman`, `docker`, or `prime` for Prime's cloud. `auto` takes Podman or
    Docker if the environment names an image and one of them works, and otherwise bubblewrap."""
    memory_gb: float = 4.0
    """Memory for all the processes of one sandbox."""
    disk_gb: float = 1.0
    """Room for the files of one sandbox. Under bubblewrap they are kept in memory."""
    max_processes: int = 256
    """Processes and threads in one sandbox."""
    command_timeout: float | None = None
    """Seconds for one command, unless the environment allows fewer. None means a third of `rollout.env_timeout`."""
    output_mb: float = 1.0
    """How much of a command's output is kept, and as much of its errors. The middle is left out."""
    keep_undeleted: bool = False
    """Let a sandbox that the environment does not delete outlive its episode, for one that shares sandboxes."""

    def __post_init__(self) -> None:
        require_choice("rollout.sandbox.runtime", self.runtime, SANDBOX_RUNTIMES)
        require_positive("rollout.sandbox.", **_numbers(self))


def _numbers(options: object) -> dict[str, float]:
    return {name: value for name, value in vars(options).items() if type(value) in (int, float)}


@dataclass(frozen=True)
class RolloutOptions:
    max_turns: int | None = None
    """Model calls for each agent of an episode. None leaves it to the environment."""
    max_episode_tokens: int | None = None
    """Tokens in a conversation, prompt and observations included. None means the model's context window."""
    append_only: bool = True
    """Extend the tokens of earlier turns. If false, the chat template renders the whole history for each turn."""
    allow_code_execution: bool = False
    """Run a v1 agent's commands in the worker itself, and not in a sandbox of the episode's own."""
    num_workers: int | None = None
    """Processes for each environment. None means one for every four cores, up to eight."""
    max_concurrent: int | None = None
    """Episodes in play at once. None means whole batches, since engines idle with fewer."""
    env_timeout: float = 600.0
    """Seconds that an environment may take between model calls, or to score."""
    engine_timeout: float = 3600.0
    """Seconds that the engine may take over one turn."""
    max_retries: int = 2
    """How often a failed episode is played again, or its transcript scored again if only its scorer failed."""
    max_worker_memory_gb: float | None = None
    """A worker that holds more is replaced. None means half of its machine's memory."""
    max_failed_share: float = 0.5
    """A run stops when a larger share of its episodes fails in each of `failure_patience` steps in a row."""
    failure_patience: int = 3
    """Steps in a row with too many failures, or with nothing to train on, after which a run saves and stops."""
    renderer: str = "auto"
    """The chat format: how messages become tokens, and how replies are read. `auto` chooses by the model's files."""
    images: bool | None = None
    """Whether the model can be shown images. None means yes for a vision model, but for Qwen3.5 and Gemma only if a
    task's prompt has one."""
    sandbox: SandboxOptions = field(default_factory=SandboxOptions)

    def __post_init__(self) -> None:
        if self.max_retries < 0:
            raise UserError(f"rollout.max_retries is {self.max_retries}. Give 0 or more.")
        if not 0 <= self.max_failed_share <= 1:
            raise UserError(f"rollout.max_failed_share is {self.max_failed_share}. Give a share from 0 to 1.")
        numbers = _numbers(self)
        require_positive("rollout.", **{name: value for name, value in numbers.items() if name not in MAY_BE_ZERO})


def check_sampling_keys(params: dict[str, Any]) -> None:
    for key in params.keys() - SAMPLING_KEYS:
        raise UserError(
            f"'{key}' is not a sampling setting.{did_you_mean(key, SAMPLING_KEYS)} Take it out of "
            "generator.sampling_params.additional_kwargs."
        )
