"""An API key that does not show itself."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from neurobasis.core.outputs import atomic_file


class Key:
    """Holds a key outside any attribute, so that no repr, copy or archive can include it."""

    __slots__ = ("reveal",)

    def __init__(self, text: str) -> None:
        self.reveal: Callable[[], str] = lambda: text.strip()

    def __repr__(self) -> str:
        return "<key>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("An API key cannot be pickled or copied.")

    @property
    def is_usable(self) -> bool:
        return re.fullmatch(r"[\w.~+/=-]{8,}", self.reveal(), re.ASCII) is not None

    def scrub(self, value: Any) -> Any:
        """Remove the key, and the part-masked form that providers quote, from JSON values."""
        if isinstance(value, dict):
            return {self.scrub(key): self.scrub(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.scrub(item) for item in value]
        if not isinstance(value, str):
            return value
        masked = re.escape(self.reveal()[:3]) + r"[\w-]*\*{3,}[\w-]*"
        return re.sub(masked, "[key]", value.replace(self.reveal(), "[key]"))

    def write(self, path: Path, provider: str) -> None:
        """Store the key in a file that only its owner can read."""
        if path.exists():
            Key.read(path, provider)  # Replace nothing but a key file.
            path.chmod(0o600)
        with atomic_file(path) as temporary:
            temporary.unlink()
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with os.fdopen(descriptor, "w", encoding="utf-8") as file:
                json.dump({f"neurobasis-{provider}-key": self.reveal()}, file)

    @classmethod
    def read(cls, path: Path, provider: str) -> "Key":
        """Read what `write` stored for this provider."""
        try:
            return cls(json.loads(path.read_bytes())[f"neurobasis-{provider}-key"])
        except (ValueError, KeyError, TypeError):
            pass  # The error would carry the file's text.
        raise ValueError(f"{path} is not a file that store_key wrote for {provider}.")
