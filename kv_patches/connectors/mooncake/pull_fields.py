"""Optional fields in a pull, the message in which a decode rank asks a prefill worker for KV.

A stock prefill worker skips the fields that it does not know. A patched one finds them on the decoded
pull, as None if the decode rank did not send them. So it reads them with `getattr(pull, name, None)`.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from kv_patches.runtime import Hook, members, own_class, wrap

MODULE = "vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector"
WORKER = "MooncakeConnectorWorker"
WITHDRAWN = "kv_patches_withdrawn"
"""Names requests of the last pull on the same socket. Its own pull has none, so stock does not answer it."""

Fill = Callable[[Any, Any], object]
"""Gives a field's value, from the decode worker and the pull that it is about to send."""


class Encoder(Protocol):
    def encode(self, message: object) -> bytes: ...


class _CodingWorker(Protocol):
    _encoder: Encoder
    _xfer_meta_decoder: object


class _PullField(NamedTuple):
    kind: Any
    fill: Fill | None


_fields: dict[str, _PullField] = {}


class _FillingEncoder:
    def __init__(self, worker: _CodingWorker, pull_class: type) -> None:
        import msgspec

        self._as_dict: Callable[..., dict[str, object]] = msgspec.structs.asdict
        self._worker, self._stock, self._pull_class = worker, worker._encoder, pull_class

    def encode(self, message: object) -> bytes:
        if type(message) is self._pull_class.__base__:
            added = {name: fill(self._worker, message) for name, (_, fill) in _fields.items() if fill}
            message = self._pull_class(**self._as_dict(message), **added)
        return self._stock.encode(message)


def _extend_pulls(stock_class: type, build: Callable[[], None], worker: _CodingWorker) -> None:
    import msgspec

    build()
    fields = [(name, kind | None, None) for name, (kind, _) in _fields.items()]
    pull_class = msgspec.defstruct("ExtendedPull", fields, bases=(stock_class,))
    worker._encoder = _FillingEncoder(worker, pull_class)
    worker._xfer_meta_decoder = msgspec.msgpack.Decoder(pull_class)


def add_field(name: str, kind: Any, fill: Fill | None = None) -> Hook:
    """The hook that adds a field, of a type that msgspec knows. Without `fill`, it is only read."""

    def apply(module: ModuleType) -> None:
        if not _fields:
            extend = functools.partial(_extend_pulls, module.MooncakeXferMetadata)
            wrap(own_class(module, WORKER), "__init__", extend)
        _fields[name] = _PullField(kind, fill)

    seams = members(WORKER, "__init__(vllm_config, ...)", "_encoder", "_xfer_meta_decoder")
    return Hook(MODULE, apply, (*seams, "MooncakeXferMetadata"))
