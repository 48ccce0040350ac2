"""Counts what the patches do to requests. The first of each kind is logged."""

from kv_patches.runtime.log import logger

INTERVENTIONS: dict[str, "Intervention"] = {}


class Intervention:
    """Declared at module level, and shown in /metrics as `kv_patches_<name>_total`."""

    def __init__(self, name: str, description: str) -> None:
        self.name = name
        self.description = description
        self.count = 0
        INTERVENTIONS[name] = self

    def record(self, detail: str, *args: object) -> None:
        """Count one. `detail` is a logging format: use %r for anything that a client sent."""
        self.count += 1
        if self.count == 1:
            logger.info(f"kv-patches: first of kv_patches_{self.name}_total: {detail}", *args)
