"""The `warm_start.*` and `scratch.*` keys."""

from dataclasses import dataclass

from skyrl_verifiers.errors import UserError, require_positive

SCRATCH = "scratch"
"""As `trainer.policy.model.path`, it asks for a new model."""


@dataclass(frozen=True)
class WarmStartOptions:
    steps: int = 0
    """Supervised updates on the episodes of the environment's oracle, before RL."""
    batch_size: int = 32
    """Episodes in each update."""
    lr: float = 1e-4
    """The peak rate of AdamW. It rises for a twentieth of the steps, and then falls to 0."""
    max_turns: int | None = None
    """Imitate only so many replies of each episode, and leave the later turns to RL. By default, all."""

    def __post_init__(self) -> None:
        if self.steps < 0:
            raise UserError(f"warm_start.steps is {self.steps}. Give a positive number, or 0 for no warm start.")
        require_positive("warm_start.", batch_size=self.batch_size, lr=self.lr, max_turns=self.max_turns)


@dataclass(frozen=True)
class ScratchOptions:
    num_layers: int = 4
    """The new model's layers."""
    hidden_size: int = 64
    """Its width, a multiple of twice its heads."""
    num_heads: int = 4
    """Its attention heads."""

    def __post_init__(self) -> None:
        require_positive("scratch.", **vars(self))
        if self.hidden_size % (2 * self.num_heads):
            raise UserError("scratch.hidden_size must be a multiple of twice scratch.num_heads. Change either.")
