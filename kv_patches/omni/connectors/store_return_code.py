"""A `put` that the Mooncake store refuses is reported as a failure.

Symptom: the sender logs success, and the receiver times out waiting for the key.
Cause: the connector ignores the store's return code, and catches only exceptions.
Rule: a code other than 0 becomes an exception, which the connector logs, counts and reports.
"""

import wrapt

from kv_patches.omni.connectors.declaration import MANY_SENDERS_UPSTREAM, STORE, STORE_CONNECTOR, declare
from kv_patches.omni.connectors.protocols import PayloadStoreConnector
from kv_patches.runtime import OMNI, Intervention, Side, mentions

REFUSED = Intervention("omni_failed_store_puts", "Puts that the Mooncake store refused")


class _CheckedStore(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def put(self, key: str, *args: object, **kwargs: object) -> object:
        code = self.__wrapped__.put(key, *args, **kwargs)
        # Some builds of Mooncake return a bool, or nothing.
        if not (code if isinstance(code, bool) else code in (None, 0)):
            REFUSED.record("%r", key)
            raise RuntimeError(f"the store returned {code!r} for {key!r}")
        return code


def check_puts(connector: PayloadStoreConnector) -> None:
    if connector.store:
        connector.store = _CheckedStore(connector.store)


PATCH = declare(
    name="omni.store-return-code",
    symptom="A put that the Mooncake store refused counts as sent, and its receiver times out",
    upstream=(MANY_SENDERS_UPSTREAM,),
    tested=OMNI.tested("<0.20"),
    not_needed={
        "the store connector checks the return code": mentions(f"{STORE}:{STORE_CONNECTOR}.put", "put_rc")
    },
    messages=("MooncakeStoreConnector: timeout waiting for",),
    connector=STORE_CONNECTOR,
    cause="The key never came to the store, as when the sender ignores the store's refusal of its put",
    side=Side.SENDER,
)
