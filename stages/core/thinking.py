"""A thinking model's markers, and where a prompt leaves it."""

from typing import Literal, NamedTuple


class Thinking(NamedTuple):
    opening: str
    closing: str
    opening_ids: list[int]
    forced_closing_ids: list[int]
    gap_ids: list[int]  # the white space that the template puts between the closing and the answer
    state: Literal["open", "undecided", "closed"] = "undecided"  # undecided: the model may open the block itself

    def after(self, prompt: str, reply_start: str) -> "Thinking":
        if reply_start:
            is_open = reply_start.lstrip().startswith(self.opening) and self.closing not in reply_start
            return self._replace(state="open" if is_open else "closed")
        end = prompt.rstrip()
        if end.endswith(self.opening):
            return self._replace(state="open")
        return self._replace(state="closed") if end.endswith(self.closing) else self

    def split(self, text: str) -> tuple[str | None, str]:
        """The reasoning, if there is any, and the answer."""
        if self.state != "open" and not text.startswith(self.opening):
            return None, text
        reasoning, _, answer = text.removeprefix(self.opening).partition(self.closing)
        return reasoning.strip() or None, answer.strip()
