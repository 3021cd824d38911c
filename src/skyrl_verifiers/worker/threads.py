"""Environments call blocking clients from a pool of threads, which forgets whose episode it works for."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from typing import Any


@cache
def follow_into_threads(variable: ContextVar[Any]) -> None:
    """From now on, work in a pool sees the value that the variable had where it was submitted."""
    submit = ThreadPoolExecutor.submit

    def submitting(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def work(value: Any) -> Any:
            variable.set(value)
            return function(*args, **kwargs)

        return submit(pool, work, variable.get())

    ThreadPoolExecutor.submit = submitting  # type: ignore[method-assign, assignment]
