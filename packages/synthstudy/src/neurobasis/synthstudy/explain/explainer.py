"""Asking for an explanation and reviewing it, with a local record of every step."""

from __future__ import annotations

import json
import os
import time
import uuid
import warnings
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from neurobasis.core.checks import check_choice
from neurobasis.core.outputs import atomic_file
from neurobasis.core.tables import write_table
from neurobasis.core.typing import PathLike

from ..plotting.base import Plot
from .prompt import FigureSummary, unmatched_numbers, validated
from .providers import DEFAULT_MODELS, Endpoint, Key

_OUTCOME = ("response", "reply", "error", "seconds", "input_tokens", "output_tokens")
_REVIEW = ("unmatched_numbers", "decision", "decided", "edited", "edited_unmatched_numbers")


class ExplainError(RuntimeError):
    """The request failed, or the reply was invalid. The audit log has the record."""


class Explainer:
    """Explains figures through your own Anthropic or OpenAI account.

    Parameters
    ----------
    provider : {"anthropic", "openai"}
        Who is asked.
    key : str or pathlib.Path, optional
        Your API key, held in memory; or the ``Path`` of a file that :meth:`store_key` wrote. It is
        never taken from the environment. A preview needs none.
    model : str, optional
        By default ``claude-haiku-5-5`` or ``gpt-6-luna``.
    log : path
        The audit log, which becomes the attribute `log`.
    base_url : str, optional
        Another address for the provider's API.
    """

    def __init__(
        self,
        provider: str,
        key: str | Path | None = None,
        model: str | None = None,
        *,
        log: PathLike = "explanations.jsonl",
        base_url: str | None = None,
    ) -> None:
        self._file = key.expanduser() if isinstance(key, Path) else None
        self._key = Key(key) if isinstance(key, str) else None
        del key  # Tracebacks can show local variables.
        if provider not in DEFAULT_MODELS:  # It is not quoted, in case it is a misplaced key.
            del provider
            raise ValueError("provider must be 'anthropic' or 'openai'.")
        if self._file:
            self._key = Key.read(self._file, provider)
        if self._key and not self._key.is_usable:
            raise ValueError(
                "key is too short, or holds characters that no key has. Copy it again."
            )
        self._endpoint = Endpoint.of(provider, model, base_url)
        self.log = AuditLog(log)

    def __repr__(self) -> str:
        return f"<Explainer: {self._endpoint.provider}, {self._endpoint.model}>"

    def preview(self, figure: Plot | FigureSummary) -> str:
        """Show the request that :meth:`explain` would send, and send nothing.

        Parameters
        ----------
        figure : Plot or FigureSummary
            What a plot function returned, or your own summary of a figure.

        Returns
        -------
        str
            The request as JSON, apart from the key.
        """
        request = self._endpoint.request(FigureSummary.of(figure).text)
        return json.dumps(request, indent=2, ensure_ascii=False)

    def explain(self, figure: Plot | FigureSummary) -> Explanation:
        """Send one request, and return the reply for your review. Every attempt is recorded.

        Parameters
        ----------
        figure : Plot or FigureSummary
            What a plot function returned, or your own summary of a figure.

        Returns
        -------
        Explanation
            The reply, pending your decision.

        Raises
        ------
        ExplainError
            If the request fails, or the reply is refused, cut short or does not pass the schema.
        """
        key, endpoint, summary = self._required_key(), self._endpoint, FigureSummary.of(figure)
        text = summary.text
        if key.scrub(text) != text:
            raise ValueError("The figure's summary holds your key. Remove it.")
        record: dict[str, Any] = {
            "id": uuid.uuid4().hex,
            "started": _now(),
            "provider": endpoint.provider,
            "model": endpoint.model,
            "sdk_version": endpoint.sdk().__version__,
            "figure": summary.title,
            "summary": text,
            "summary_hash": summary.hash,
            "request": endpoint.request(text),
            "status": "unfinished",
        } | dict.fromkeys(_OUTCOME + _REVIEW)
        self.log.append(key.scrub(record))
        began, outcome = time.perf_counter(), {"status": "cancelled"}
        try:
            outcome = _attempt(endpoint, record["request"], text, key)
        finally:
            record |= outcome | {"seconds": time.perf_counter() - began}
            self.log.append({name: record[name] for name in ("id", "seconds", *outcome)})
        if record["status"] != "ok":
            raise ExplainError(f"{record['error']} (record {record['id']} in {self.log.path})")
        return Explanation(record, self.log)

    def find(self, figure: Plot | FigureSummary) -> Explanation | None:
        """Return the log's latest explanation of this very figure that was not rejected.

        Parameters
        ----------
        figure : Plot or FigureSummary
            What a plot function returned, or your own summary of a figure.

        Returns
        -------
        Explanation or None
            The explanation, if there is one. Nothing is sent.
        """
        wanted = FigureSummary.of(figure).hash
        for record in reversed(self.log.records()):
            is_usable = record.get("decision") not in (None, "rejected")
            if is_usable and record.get("summary_hash") == wanted:
                return Explanation(record, self.log)
        return None

    def store_key(self, path: PathLike) -> None:
        """Write the key, unencrypted, to a file that only you can read.

        Parameters
        ----------
        path : path
            The file. Pass it as a ``Path`` to `key` to read it again.
        """
        file = Path(path).expanduser()
        self._required_key().write(file, self._endpoint.provider)
        self._file = file

    def forget_key(self) -> None:
        """Drop the key, and delete the file that it was last stored in or read from."""
        if self._file:
            self._file.unlink(missing_ok=True)
        self._key = self._file = None

    def _required_key(self) -> Key:
        if self._key is None:
            raise ValueError("There is no key. Make an Explainer with key=.")
        return self._key


class Explanation:
    """An AI-generated reading of one figure, pending until you accept, edit or reject it.

    Parameters
    ----------
    record : dict
        Its record in the log.
    log : AuditLog
        Where decisions are recorded.
    """

    label = "AI-generated"

    def __init__(self, record: dict[str, Any], log: AuditLog) -> None:
        self._record, self._log = record, log

    def __repr__(self) -> str:
        return f"<Explanation of {self._record['figure']!r}: {self.label}, {self.decision}>"

    @property
    def decision(self) -> str:
        """One of "pending", "accepted", "edited" and "rejected"."""
        return str(self._record["decision"])

    @property
    def unmatched_numbers(self) -> list[str]:
        """The numbers in the text, as edited, that the figure's summary does not hold."""
        return list(self._record[f"{'edited_' if self._record['edited'] else ''}unmatched_numbers"])

    def show(self, figure: Plot | FigureSummary) -> str:
        """Return the labelled text, which is withheld if the figure has changed.

        Parameters
        ----------
        figure : Plot or FigureSummary
            The figure beside which the text will stand.

        Returns
        -------
        str
            The text with its label and any unmatched numbers, or the reason why it is withheld.
        """
        if FigureSummary.of(figure).hash != self._record["summary_hash"]:
            return "The explanation is withheld: it was written for another figure."
        if self.decision == "rejected":
            return f"The {self.label} explanation was rejected."
        reply = self._reply
        lines = [f"{self.label} by {self._record['model']}; {self.decision}.", reply["headline"]]
        lines += [*reply["reading"], *(f"Caveat: {caveat}" for caveat in reply["caveats"])]
        if self.unmatched_numbers:
            lines.append(f"Not found in the figure: {'; '.join(self.unmatched_numbers)}.")
        lines.append("The check finds numbers in the figure, not whether they are used rightly.")
        return "\n".join(lines)

    def accept(self) -> None:
        """Record that you accept the text as it stands."""
        self._decide("edited" if self._record["edited"] else "accepted")

    def reject(self) -> None:
        """Record that you reject it."""
        self._decide("rejected")

    def edit(self, **parts: str | list[str]) -> None:
        """Replace parts of the text. The log keeps the original too.

        Parameters
        ----------
        **parts : str or list of str
            A new ``headline`` (text), ``reading`` or ``caveats`` (lists of sentences).
        """
        for name in parts:
            check_choice("The part to edit", name, self._reply)
        edited = validated(self._reply | parts)
        unmatched = unmatched_numbers(_sentences(edited), self._record["summary"])
        self._decide("edited", edited=edited, edited_unmatched_numbers=unmatched)

    @property
    def _reply(self) -> dict[str, Any]:
        return dict(self._record["edited"] or self._record["reply"])

    def _decide(self, decision: str, **more: object) -> None:
        change = {"id": self._record["id"], "decision": decision, "decided": _now()} | more
        self._log.append(change)
        self._record |= change


def _attempt(endpoint: Endpoint, request: dict[str, Any], summary: str, key: Key) -> dict[str, Any]:
    """Return the outcome. The SDK's exceptions end here, since they hold the request's headers."""
    outcome: dict[str, Any] = {"status": "failed"}
    try:
        outcome["response"] = endpoint.send(request, key)
        outcome["status"] = "invalid"
        text, tokens, unfinished = endpoint.read(outcome["response"])
        outcome |= tokens | {"reply": text}
        if unfinished:
            return dict(key.scrub(outcome | {"error": unfinished.strip()}))
        reply = validated(key.scrub(json.loads(text)))
        outcome |= {"status": "ok", "reply": reply, "decision": "pending"}
        outcome["unmatched_numbers"] = unmatched_numbers(_sentences(reply), summary)
    except Exception as error:
        what = "The request failed" if outcome["status"] == "failed" else "The reply is invalid"
        outcome["error"] = f"{what}: {type(error).__name__}: {error}"
    return dict(key.scrub(outcome))


def _sentences(reply: dict[str, Any]) -> str:
    return "\n".join([reply["headline"], *reply["reading"], *reply["caveats"]])


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class AuditLog:
    """A file of JSON lines that only grows. A later line with the same ``id`` adds to a record.

    Parameters
    ----------
    path : path
        The file, which is created with the first entry.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().resolve()

    def append(self, entry: dict[str, Any]) -> None:
        """Write an entry through to the disk.

        Parameters
        ----------
        entry : dict
            JSON values, with the ``id`` of the record.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            # The line break comes first, so that a line cut short by a kill spoils no other.
            file.write(b"\n" + json.dumps(entry).encode())
            file.flush()
            os.fsync(file.fileno())

    def records(self) -> list[dict[str, Any]]:
        """Read the log, with a warning for each damaged line.

        Returns
        -------
        list of dict
            One record for each attempt, oldest first.
        """
        records: dict[str, dict[str, Any]] = {}
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        for number, line in enumerate(lines, 1):
            try:
                if line:
                    entry = json.loads(line)
                    records.setdefault(entry["id"], {}).update(entry)
            except (ValueError, KeyError, TypeError):
                warnings.warn(f"Line {number} of {self.path} is damaged.", stacklevel=2)
        return list(records.values())

    def export(self, path: PathLike) -> None:
        """Write the records to another file.

        Parameters
        ----------
        path : path
            A ``.json`` file, or a ``.csv`` file, whose nested values are JSON.
        """
        suffix = check_choice("The export's suffix", Path(path).suffix.lower(), [".json", ".csv"])
        if Path(path).expanduser().resolve() == self.path:
            raise ValueError("path is the log itself. Export to another file.")
        if suffix == ".json":
            with atomic_file(path) as temporary:
                temporary.write_text(json.dumps(self.records(), indent=2), encoding="utf-8")
            return
        rows = [
            {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in record.items()}
            for record in self.records()
        ]
        write_table(pd.DataFrame(rows, columns=None if rows else ["id"]), path)
