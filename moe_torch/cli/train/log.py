"""The file of ``--log``: one line of JSON for each window of steps."""

import json
from pathlib import Path
from typing import Any


def start(path: Path, resumed_at: int | None) -> None:
    """Empty the log, or on resuming drop the steps that the checkpoint does not have."""
    if resumed_at is None:
        path.write_text("")
    elif path.is_file():
        lines = path.read_bytes().splitlines(keepends=True)
        kept = [line if line.endswith(b"\n") else line + b"\n" for line in lines]
        kept = [line for line in kept if not _is_undone(line, resumed_at)]
        if kept != lines:
            with path.open("r+b") as log:  # Not emptied first, in case we are killed.
                log.writelines(kept)
                log.truncate()


def append(path: Path, entry: dict[str, Any]) -> None:
    with path.open("a") as log:
        print(json.dumps(entry), file=log)


def _is_undone(line: bytes, resumed_at: int) -> bool:
    """Lines that are not ours stay."""
    try:
        return bool(json.loads(line)["step"] > resumed_at)
    except ValueError:
        return line.startswith(b"{")  # Cut short when the run was killed.
    except (KeyError, TypeError):
        return False
