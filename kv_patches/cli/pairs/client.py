"""Requests to one server. They go to its URL and nowhere else: through no proxy, and after no redirect."""

import argparse
import http.client
import json
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from kv_patches.cli.display import printable

_MAX_BYTES = 32 << 20
_SAMPLE = re.compile(r"^([\w:]+)(?:\{(.*)\})? +([-+.\d]+(?:e[-+]?\d+)?)\b", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


class RequestFailed(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(printable(message))
        self.status = status


def url(text: str) -> str:
    """A server's root, from "host:8000", "http://host:8000/v1/" and the like."""
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        is_plain = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_plain = False
    if not is_plain or not re.fullmatch(r"[!-~]+", text) or set(text) & set("@?#"):
        # It is not repeated, since it may hold a password.
        raise argparse.ArgumentTypeError("expected a URL such as http://host:8000, with no user or query")
    root = re.sub(r"(/v1(/models|(/chat)?/completions)?|/query)$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc.lower()}{root}"


class MetricsPage:
    def __init__(self, text: str) -> None:
        self._samples: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for name, labels, value in _SAMPLE.findall(text):
            self._samples[name].append((labels, value))

    def samples(self, name: str) -> list[tuple[dict[str, str], float]]:
        return [(dict(_LABEL.findall(labels)), float(value)) for labels, value in self._samples[name]]

    def total(self, name: str, **wanted: str) -> float:
        return sum(value for labels, value in self.samples(name) if wanted.items() <= labels.items())

    def labels(self, name: str, label: str) -> list[str]:
        """Of the samples that are not zero."""
        return sorted({labels[label] for labels, value in self.samples(name) if value and label in labels})


@dataclass
class Endpoint:
    name: str
    url: str
    timeout_s: float
    api_key: str | None = None

    def json(self, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> Any:
        try:
            return json.loads(self._request(path, body, headers or {}))
        except (ValueError, RecursionError):
            raise RequestFailed(f"the {self.name} server's answer to {self.url}{path} is not JSON") from None

    def metrics(self) -> MetricsPage:
        """Empty for a server that does not show them."""
        try:
            return MetricsPage(self._request("/metrics", None, {}).decode(errors="replace"))
        except RequestFailed as error:
            if error.status is None:
                raise
            return MetricsPage("")

    def _request(self, path: str, body: object, headers: Mapping[str, str]) -> bytes:
        where = f"the {self.name} server ({self.url}{path})"
        headers = {"Content-Type": "application/json", **headers}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        try:
            status, answer = self._exchange(path, None if body is None else json.dumps(body), headers)
        except TimeoutError:
            raise RequestFailed(f"{where} did not answer in {self.timeout_s:g} s") from None
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise RequestFailed(f"the request to {where} failed: {error}") from None
        if status in (401, 403):
            raise RequestFailed(f"{where} answered {status}: check --api-key or VLLM_API_KEY", status)
        if status != 200:
            raise RequestFailed(f"{where} answered {status}: {answer[:300].decode(errors='replace')}", status)
        return answer

    def _exchange(self, path: str, body: str | None, headers: Mapping[str, str]) -> tuple[int, bytes]:
        parts, deadline = urlsplit(self.url), time.monotonic() + self.timeout_s
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        # Closing the connection makes vLLM abort a request that is still running.
        with closing(connect(parts.netloc, timeout=self.timeout_s)) as connection:
            connection.request("GET" if body is None else "POST", parts.path + path, body, headers)
            with connection.getresponse() as response:
                answer = bytearray()
                while piece := response.read1(1 << 16):
                    answer += piece
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    if len(answer) > _MAX_BYTES:
                        raise OSError(f"its answer is over {_MAX_BYTES >> 20} MB")
                return response.status, bytes(answer)
