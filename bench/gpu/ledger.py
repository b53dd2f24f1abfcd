"""What has run and how it ended, one JSON line each, so that a later run can go on from there."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

PASSED, FAILED, SKIPPED, UNFINISHED = "passed", "FAILED", "skipped", "unfinished"


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "ledger.jsonl"

    @classmethod
    def of(cls, folder: Path, subject: str) -> "Ledger":
        """A folder holds results on one subject. Those on another are moved aside."""
        ledger = cls(folder)
        folder.mkdir(parents=True, exist_ok=True)
        if (rows := ledger.rows()) and rows[0].get("subject") != subject:
            results = list(folder.iterdir())
            aside = Path(tempfile.mkdtemp(prefix=f"{folder.name}-earlier-", dir=folder.parent))
            for path in results:
                path.rename(aside / path.name)
            print(f"The results of other code or another GPU are now in {aside}")
        if not ledger.rows():
            ledger.add(subject=subject)
        return ledger

    def add(self, **row: Any) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for line in self.path.read_text().splitlines() if self.path.exists() else []:
            with contextlib.suppress(json.JSONDecodeError):  # its writer was killed
                rows.append(json.loads(line))
        return rows

    def passed(self, kind: str) -> set[str]:
        """The tasks, or the tests, whose last run passed."""
        latest = {row[kind]: row["result"] for row in self.rows() if kind in row}
        return {name for name, result in latest.items() if result == PASSED}
