"""The settings of rollouts that SkyRL's `GeneratorConfig` has no place for: the `rollout.*` keys."""

from dataclasses import dataclass

from skyrl_verifiers.errors import UserError


@dataclass(frozen=True)
class RolloutOptions:
    max_turns: int | None = None
    """Model calls for each seat of an episode. None leaves it to the environment."""
    max_episode_tokens: int | None = None
    """Tokens in a conversation, prompt and observations included. None means the model's context window."""
    append_only: bool = True
    """Extend the tokens of earlier turns. If false, the chat template renders the whole history for each turn."""
    allow_code_execution: bool = False
    """Let the policy's commands and code run on this machine, with no sandbox."""
    num_workers: int | None = None
    """Processes for each environment. None means one for every four cores, up to eight."""
    max_concurrent: int = 256
    """Episodes in play at once."""
    env_timeout: float = 600.0
    """Seconds that an environment may take between model calls, or to score."""
    engine_timeout: float = 3600.0
    """Seconds that the engine may take over one turn."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not isinstance(value, bool) and not value > 0:
                raise UserError(f"rollout.{name} is {value}. Give a positive number.")
