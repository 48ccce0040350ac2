"""`MultiConnector` and its step's metadata, as far as the rules use them."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, Protocol


class MultiMetadata(Protocol):
    extra_async_saves: dict[str, int] | None


class MultiConnector(Protocol):
    _connectors: Sequence[Any]
    _vllm_config: Any
    role: Enum
