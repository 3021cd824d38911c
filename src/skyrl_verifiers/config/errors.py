"""An error that knows which key it is about, so that a config file can add the line."""

from skyrl_verifiers.errors import UserError


class WrongSetting(UserError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
