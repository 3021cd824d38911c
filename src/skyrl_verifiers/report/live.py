"""A run's own page, kept up to date as it trains. Trouble with the page is never the run's."""

from collections.abc import Mapping

from skyrl_verifiers.errors import describe
from skyrl_verifiers.report.page import write_page
from skyrl_verifiers.report.reader import RunReader
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.runs.folder import RunFolder


class LiveReport:
    def __init__(self, run: RunFolder, reporter: Reporter) -> None:
        self._run, self._reporter = run, reporter
        self._reader: RunReader | None = None
        self._warned = False

    def step_logged(self, step: int, metrics: Mapping[str, float]) -> None:
        """After an evaluation, bring the page up to date with what is new."""
        if any(key.startswith("eval/") for key in metrics):
            self._write("running")

    def write(self, status: str) -> bool:
        """Read the whole folder again, since a run that starts or ends may have rewritten its files."""
        self._reader, self._warned = None, False
        return self._write(status)

    def _write(self, status: str) -> bool:
        try:
            self._reader = self._reader or RunReader(self._run)
            write_page(self._run.report, {self._run.path.name: self._reader}, status)
        except Exception as error:
            if not self._warned:
                self._reporter.warn(f"{self._run.report} could not be written. {describe(error)}")
            self._warned = True
            return False
        return True
