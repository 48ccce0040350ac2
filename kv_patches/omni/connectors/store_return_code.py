"""A `put` that the Mooncake store refuses is reported as a failure.

Symptom: the sender logs success, and the receiver times out waiting for the key.
Cause: the connector ignores the store's return code, and catches only exceptions.
Rule: a code other than 0 becomes an exception, which the connector logs, counts and reports.
"""

from types import ModuleType
from typing import Protocol

import wrapt

from kv_patches.omni.connectors.engine_names import (
    MANY_SENDERS_UPSTREAM,
    STORE,
    STORE_CONNECTOR,
    Put,
    PutResult,
)
from kv_patches.runtime import OMNI, Hook, Intervention, Patch, Side, members, mentions, own_class, wrap

REFUSED = Intervention("omni_failed_store_puts", "Puts that the Mooncake store refused")


class _CheckedStore(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def put(self, key: str, *args: object, **kwargs: object) -> object:
        code = self.__wrapped__.put(key, *args, **kwargs)
        # Some builds of Mooncake return a bool, or nothing.
        if not (code if isinstance(code, bool) else code in (None, 0)):
            REFUSED.record("%r", key)
            raise RuntimeError(f"the store returned {code!r} for {key!r}")
        return code


class _PayloadStore(Protocol):
    store: object


def _put(inner: Put, connector: _PayloadStore) -> PutResult:
    if connector.store and not isinstance(connector.store, _CheckedStore):
        connector.store = _CheckedStore(connector.store)
    return inner()


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, STORE_CONNECTOR), "put", _put)


PATCH = Patch(
    name="omni.store-return-code",
    symptom="A put that the Mooncake store refused counts as sent, and its receiver times out",
    upstream=(MANY_SENDERS_UPSTREAM,),
    engine=OMNI,
    offered=">=0.18",
    tested=OMNI.tested("<0.20"),
    not_needed={
        "the store connector checks the return code": mentions(f"{STORE}:{STORE_CONNECTOR}.put", "put_rc")
    },
    hooks=(Hook(STORE, _apply, members(STORE_CONNECTOR, "put(...)", "store")),),
    messages=("MooncakeStoreConnector: timeout waiting for",),
    connector=STORE_CONNECTOR,
    cause="The key never came to the store, as when the sender ignores the store's refusal of its put",
    side=Side.SENDER,
)
