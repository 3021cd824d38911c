"""The `judge.*` keys, which say who answers when an environment calls a model other than the policy."""

from dataclasses import dataclass

from skyrl_verifiers.errors import UserError, require_positive


@dataclass(frozen=True)
class JudgeOptions:
    base_url: str | None = None
    """An OpenAI-compatible server that gets all the environment's calls to judges, simulated users and opponents."""
    model: str | None = None
    """The model that answers those calls. Without `judge.base_url`, it is loaded here, by its name or folder."""
    api_key_var: str | None = None
    """The name of the variable that holds the server's key."""
    max_concurrent: int = 32
    """Calls that are sent at once."""
    max_retries: int = 6
    """How often a call is sent again while the server is busy or down."""
    timeout: float = 600.0
    """Seconds that the server may take over one call, or may ask us to wait."""
    device: str = "auto"
    """Where a model that is loaded here runs, as in `local.device`."""
    max_tokens: int = 1024
    """The longest reply of a model that is loaded here, unless a call asks for a shorter one."""

    def __post_init__(self) -> None:
        require_positive("judge.", max_concurrent=self.max_concurrent, timeout=self.timeout, max_tokens=self.max_tokens)
        if self.max_retries < 0:
            raise UserError(f"judge.max_retries is {self.max_retries}. Give 0 or more.")
        if self.api_key_var and not self.base_url:
            raise UserError("judge.api_key_var is for the server at judge.base_url. Set that too, or leave it out.")
        if self.api_key_var and not self.api_key_var.isidentifier():  # It is not quoted, as it may be the key.
            raise UserError("judge.api_key_var is not a variable's name. Export the key, and give the variable's name.")

    @property
    def is_local(self) -> bool:
        return bool(self.model and not self.base_url)
