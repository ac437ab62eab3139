"""The tokens of ``--text``: one plain text, or JSON Lines of texts or chats."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_torch.cli.files import read_text

Record = str | list[dict[str, Any]]  # A text, or the messages of a chat.

_EXPECTED = 'a string, or an object with "text", "messages", or "prompt" and "completion"'


def read_records(path: Path) -> list[Record]:
    """A file whose name ends in ``.jsonl`` or ``.ndjson`` has a record on each line."""
    if not (text := read_text(path)).strip():
        raise ValueError(f"--text {path} is empty")
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        return [text]
    # splitlines would also cut at characters that JSON allows inside a string.
    lines = enumerate(text.split("\n"), 1)
    return [_record(line, f"line {n} of --text {path}") for n, line in lines if line.strip()]


def tokens_of(records: list[Record], tokenizer: Any, most: int) -> Iterator[list[int]]:
    """Each record's tokens, until there have been ``most``."""
    for record in records:
        is_chat = not isinstance(record, str)
        text = _rendered(record, tokenizer) if is_chat else record
        options = {"add_special_tokens": not is_chat, "truncation": True, "max_length": most}
        if tokens := tokenizer(text, **options)["input_ids"][:most]:
            yield tokens
        if not (most := most - len(tokens)):
            return


def _record(line: str, place: str) -> Record:
    try:
        value = json.loads(line)
    except ValueError as error:
        raise ValueError(f"{place} is not JSON ({error}); put one record on each line") from error
    if isinstance(value, dict):
        parts = [value.get("prompt"), value.get("completion")]
        is_pair = isinstance(parts[0], (str, list)) and type(parts[0]) is type(parts[1])
        value = value.get("messages") or value.get("text", parts[0] + parts[1] if is_pair else None)  # type: ignore[operator]
    is_chat = (
        isinstance(value, list)
        and value
        and all(isinstance(m, dict) and "role" in m for m in value)
    )
    if not (isinstance(value, str) or is_chat):
        raise ValueError(f'{place} must be {_EXPECTED}; a message has a "role" and a "content"')
    return value  # type: ignore[no-any-return]


def _rendered(messages: Record, tokenizer: Any) -> str:
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise ValueError(
            '--text holds chats, and MODEL has no chat template; give each as a "text"'
        )
    try:
        text: str = tokenizer.apply_chat_template(messages, tokenize=False)
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the chat template of MODEL refuses a chat of --text: {error}") from error
    return text
