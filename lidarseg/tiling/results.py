"""What a batch returns: a result for each file, and their summary."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Self, TypeVar

from lidarseg.core.errors import LidarsegError

PayloadT = TypeVar("PayloadT")


@dataclass
class FileResult(Generic[PayloadT]):
    """The result for one item. The field names, except `payload`, are keys of the JSON output."""

    input: str
    output: str | None
    status: Literal["done", "skipped", "failed"]
    points: int = 0
    message: str | None = None  # why the item was skipped or failed
    details: dict[str, Any] = field(default_factory=dict)  # further JSON keys
    payload: PayloadT | None = field(default=None, repr=False)  # what a job returns to its command

    @classmethod
    def from_error(cls, input_name: object, error: LidarsegError) -> Self:
        """Return the result of an item that failed with `error`."""
        return cls(str(input_name), None, "failed", message=str(error))

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON form."""
        keys = ("input", "output", "status", "points", "message")
        return {key: getattr(self, key) for key in keys} | self.details


@dataclass
class BatchSummary(Generic[PayloadT]):
    """The results of all items in input order, and `details` that concern the whole batch."""

    files: list[FileResult[PayloadT]]
    details: dict[str, Any] = field(default_factory=dict)

    def raise_first_failure(self) -> Self:
        """Raise the error of the first item that failed. If none did, return the summary."""
        for result in self.files:
            if result.status == "failed":
                raise LidarsegError(result.message)
        return self

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON form, with the number of items of each status."""
        status_counts = Counter(result.status for result in self.files)
        return {
            **self.details,
            "done": status_counts["done"],
            "skipped": status_counts["skipped"],
            "failed": status_counts["failed"],
            "points": sum(result.points for result in self.files),
            "files": [result.as_dict() for result in self.files],
        }
