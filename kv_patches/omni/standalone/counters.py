"""What standalone stages count."""

from kv_patches.runtime import Intervention

REFUSED_SENDERS = Intervention("omni_refused_senders", "Handles that named a host that is not allowed")
MISSING_PAYLOADS = Intervention("omni_missing_payloads", "Requests failed because their payload never came")
DISCARDED_PAYLOADS = Intervention(
    "omni_discarded_payloads", "Payloads dropped because their request was gone"
)
