"""How a patch declares a rule of the scheduler's adapter."""

from typing import Any

from kv_patches.runtime import VLLM, Patch, activity

ENABLED: set[str] = set()
"""The rules that a new scheduler gets, if its server can have their fault. Most have their patch's name."""


def rule(name: str, needs: tuple[str, ...] = (), brings: tuple[str, ...] = (), **fields: Any) -> Patch:
    """A patch that the adapter calls. Unless `fields` say otherwise, every vLLM needs it.

    The patches that it `brings` are "not needed" where stock cannot have their fault, so their own rows
    do not land there. This patch opens the way to the fault, and so turns their rules on with its own.
    """
    fields = {
        "engine": VLLM,
        "offered": ">=0.18",
        "not_needed": {},
        "active_if": activity.when_marked,
        **fields,
    }
    return Patch(name, needs=(*brings, *needs), brings=brings, **fields)
