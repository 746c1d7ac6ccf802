"""Interactive prompts on standard input and output."""

import select
import sys

from calibration.errors import InputError


class InputClosedError(Exception):
    """Standard input reached end of file."""


class Prompter:
    def __init__(self) -> None:
        # Unbuffered, so that `select` can tell whether an answer is waiting.
        self._stdin = open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115

    @property
    def has_input(self) -> bool:
        return bool(select.select([self._stdin], [], [], 0)[0])

    def read_answer(self) -> str:
        if not (line := self._stdin.readline()):
            raise InputClosedError
        return line.decode(errors="replace").strip().lower()

    def choose(self, question: str, choices: dict[str, str]) -> str:
        """Prompt until the answer is a key of `choices`, which maps keys to descriptions. "" is Enter."""
        menu = ", ".join(f"{key or 'Enter'}: {description}" for key, description in choices.items())
        while True:
            print(f"{question} [{menu}]", flush=True)
            if (answer := self.read_answer()[:1]) in choices:
                return answer

    def confirm(self, question: str, error_message: str) -> None:
        """Ask a yes/no question, and raise `InputError(error_message)` on no."""
        if self.choose(question, {"y": "yes", "n": "no"}) == "n":
            raise InputError(error_message)
