"""Shows that a handle's prompt and additional information are what the previous stage made.

They pass through a client and go into the model, and a model that is given others raises, which ends
its engine. No check of their form can rule that out: a talker's prompt must be as long as its payload.

- Each payload carries a secret, which only the two stages see. So they need no shared setting.
- A signature is a checksum and a code made with that secret. The checksum lets the API server refuse
  a damaged handle before its payload is used up. The code is checked when the payload has come.
"""

import base64
import hashlib
import hmac
import json

_CHECKSUM_LENGTH, _CODE_LENGTH = 8, 16


def digest(content: object) -> str:
    return _text(hashlib.sha256(json.dumps(content, sort_keys=True).encode()).digest())


def checksum_of(content: object) -> str:
    return digest(content)[:_CHECKSUM_LENGTH]


def sign(secret: str, content_digest: str) -> str:
    return content_digest[:_CHECKSUM_LENGTH] + secret_for(secret, content_digest)[:_CODE_LENGTH]


def has_checksum(signature: str, content_digest: str) -> bool:
    return signature.startswith(content_digest[:_CHECKSUM_LENGTH])


def is_genuine(signature: str, secret: str, content_digest: str) -> bool:
    return hmac.compare_digest(signature.encode(), sign(secret, content_digest).encode())


def secret_for(key: str, message: str) -> str:
    return _text(hmac.digest(key.encode(), message.encode(), "sha256"))


def _text(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode()
