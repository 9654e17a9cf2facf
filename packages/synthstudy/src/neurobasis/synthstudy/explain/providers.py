"""Requests through the providers' official SDKs, with an API key that does not show itself."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from neurobasis.core.extras import import_extra
from neurobasis.core.outputs import atomic_file

from .prompt import INSTRUCTIONS, SCHEMA

#: Taken from the SDKs' lists. A test fails once an installed SDK marks one as retired.
DEFAULT_MODELS = {"anthropic": "claude-haiku-5-5", "openai": "gpt-6-luna"}
_ADDRESSES = {"anthropic": "https://api.anthropic.com", "openai": "https://api.openai.com/v1"}
_ANTHROPIC_VERSION = "2023-06-01"
_MOST_TOKENS = 16_000  # Reasoning counts towards it; the reply itself needs a few hundred.
_TIMEOUT = 300.0
_TRANSPORT_HEADERS = ("host", "content-length", "accept-encoding", "connection")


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


@dataclass(frozen=True)
class Endpoint:
    """A provider, a model and an address."""

    provider: str
    model: str
    base_url: str

    @classmethod
    def of(cls, provider: str, model: str | None, base_url: str | None) -> "Endpoint":
        """Fill in the defaults. The SDKs' environment variables cannot redirect the key."""
        address = (base_url or _ADDRESSES[provider]).rstrip("/")
        parts = urlsplit(address)
        if not (parts.scheme == "https" or (parts.scheme == "http" and _is_local(address))):
            raise ValueError("base_url must use https, unless it is on this machine.")
        if parts.username or parts.password or parts.query:
            raise ValueError("base_url is recorded, so it must hold no user, password or query.")
        return cls(provider, model or DEFAULT_MODELS[provider], address)

    def request(self, summary: str) -> dict[str, Any]:
        """Return the whole request, apart from the key."""
        user = {"role": "user", "content": summary}
        headers = {"accept": "application/json", "content-type": "application/json"}
        headers["user-agent"] = "neurobasis-synthstudy"
        body: dict[str, Any] = {"model": self.model}
        if self.provider == "anthropic":
            path = "/v1/messages"
            headers["anthropic-version"] = _ANTHROPIC_VERSION
            body |= {"max_tokens": _MOST_TOKENS, "system": INSTRUCTIONS, "messages": [user]}
            body["output_config"] = {"format": {"type": "json_schema", "schema": SCHEMA}}
        else:
            path = "/chat/completions"
            body |= {"max_completion_tokens": _MOST_TOKENS, "store": False}
            body["messages"] = [{"role": "system", "content": INSTRUCTIONS}, user]
            schema = {"name": "explanation", "strict": True, "schema": SCHEMA}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return {"url": self.base_url + path, "headers": headers, "body": body}

    def sdk(self) -> Any:
        return import_extra(self.provider, "explain", package="synthstudy")

    def send(self, request: dict[str, Any], key: Key) -> str:
        """Make one attempt, with no retry and no redirect, and return the response's text."""
        sdk, anthropic = self.sdk(), self.provider == "anthropic"

        def as_previewed(outgoing: Any) -> None:
            """Drop the headers that the SDK adds about this machine, or from the environment."""
            for name in set(outgoing.headers) - set(_TRANSPORT_HEADERS):
                del outgoing.headers[name]
            outgoing.headers.update(request["headers"])
            name, scheme = ("x-api-key", "") if anthropic else ("authorization", "Bearer ")
            outgoing.headers[name] = scheme + key.reveal()

        received = []
        http = sdk.DefaultHttpxClient(
            follow_redirects=False,
            trust_env=not _is_local(self.base_url),
            event_hooks={
                "request": [as_previewed],
                "response": [lambda response: received.append(response.read())],
            },
        )
        # The hook adds the key, so the SDK's own objects and logs never hold it.
        settings = {"api_key": "withheld", "base_url": self.base_url, "http_client": http}
        settings |= {"max_retries": 0, "timeout": _TIMEOUT}
        if anthropic:
            with sdk.Anthropic(**settings, open_telemetry=False) as client:
                client.messages.create(**request["body"])
        else:
            with sdk.OpenAI(**settings) as client:
                client.chat.completions.create(**request["body"])
        return str(received[-1].decode(errors="replace"))

    def read(self, response: str) -> tuple[str, dict[str, Any], str]:
        """Return the model's text, the tokens spent and, if it did not finish, the reason."""
        try:
            answer = json.loads(response)
            usage = answer.get("usage") or {}
            if self.provider == "anthropic":
                text = "".join(part["text"] for part in answer["content"] if part["type"] == "text")
                spent = usage.get("input_tokens"), usage.get("output_tokens")
                reason = answer.get("stop_reason")
                detail = (answer.get("stop_details") or {}).get("explanation")
            else:
                choice = answer["choices"][0]
                detail = choice["message"].get("refusal")
                text = choice["message"].get("content") or detail or ""
                spent = usage.get("prompt_tokens"), usage.get("completion_tokens")
                reason = "refusal" if detail else choice.get("finish_reason")
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError("the response holds no message") from error

        tokens = {"input_tokens": spent[0], "output_tokens": spent[1]}
        if reason in (None, "end_turn", "stop"):
            return str(text), tokens, ""
        if reason in ("max_tokens", "length"):
            detail = f"The reply was cut at {_MOST_TOKENS:,} tokens, reasoning included."
        return str(text), tokens, f"The provider stopped for the reason {reason!r}. {detail or ''}"


def _is_local(address: str) -> bool:
    return urlsplit(address).hostname in ("localhost", "127.0.0.1", "::1")
