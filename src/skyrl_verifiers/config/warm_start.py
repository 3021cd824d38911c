"""The `warm_start.*` and `scratch.*` keys."""

from dataclasses import dataclass, field

from skyrl_verifiers.errors import UserError, require_positive

SCRATCH = "scratch"
"""As `trainer.policy.model.path`, it asks for a new model."""


@dataclass(frozen=True)
class WarmStartTeacher:
    base_url: str | None = None
    """An OpenAI-compatible server, whose model plays training tasks for the warm start to learn from."""
    model: str | None = None
    """The server's name for that model. It can be left out if the server lists only one."""
    api_key_var: str | None = None
    """The name of the variable that holds the server's key."""
    tasks: int = 1024
    """The most training tasks that the teacher plays, once each."""
    max_tokens: int = 2048
    """The teacher's longest reply. A reply that is cut off is not imitated."""

    def __post_init__(self) -> None:
        require_positive("warm_start.teacher.", tasks=self.tasks, max_tokens=self.max_tokens)
        if (self.model or self.api_key_var) and not self.base_url:
            raise UserError("A teacher needs warm_start.teacher.base_url. Set that too, or leave its other keys out.")
        if self.api_key_var and not self.api_key_var.isidentifier():  # It is not quoted, as it may be the key.
            raise UserError(
                "warm_start.teacher.api_key_var is not a variable's name. Export the key, and give the variable's name."
            )


@dataclass(frozen=True)
class WarmStartOptions:
    steps: int = 0
    """Supervised updates before RL. They imitate the environment's oracle, unless you name another source."""
    batch_size: int = 32
    """Episodes in each update."""
    lr: float = 1e-4
    """The peak rate of AdamW. It rises for a twentieth of the steps, and then falls to 0."""
    max_turns: int | None = None
    """Imitate only so many replies of each episode, and leave the later turns to RL. By default, all."""
    plays: int = 1
    """How often the oracle plays each task. More than once is of use only if it plays differently each time."""
    epochs: int | None = None
    """Passes over the episodes, in place of `steps`. It is 3 if you name a source and give neither."""
    data: str | None = None
    """A chat JSONL file to imitate, or the folder of an earlier run or evaluation."""
    min_reward: float | None = None
    """The least reward of an episode that is imitated, from a folder or a teacher. By default, the good ones are."""
    teacher: WarmStartTeacher = field(default_factory=WarmStartTeacher)

    def __post_init__(self) -> None:
        if self.steps < 0:
            raise UserError(f"warm_start.steps is {self.steps}. Give a positive number, or 0 for no warm start.")
        sizes = {"batch_size": self.batch_size, "max_turns": self.max_turns, "epochs": self.epochs}
        require_positive("warm_start.", lr=self.lr, plays=self.plays, **sizes)
        if self.data and self.teacher.base_url:
            raise UserError("A warm start has one source. Leave warm_start.data or warm_start.teacher.base_url out.")

    @property
    def source(self) -> str | None:
        """None for the oracle."""
        return self.data or self.teacher.base_url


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
