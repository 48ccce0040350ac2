"""What a running server says about itself."""

from dataclasses import dataclass

from kv_patches.cli.display import printable
from kv_patches.cli.pairs.client import Endpoint, RequestFailed


@dataclass(frozen=True)
class ServerIdentity:
    url: str
    vllm: str | None
    models: dict[str, int | None]
    """With the most tokens that each takes."""
    block_size: int | None
    window: int | None
    """The sliding window. /metrics shows it only if every layer has it."""
    version: str | None
    """The package's. None if /metrics does not show it."""
    patches: list[str]
    active: list[str]

    @classmethod
    def of(cls, server: Endpoint) -> "ServerIdentity":
        try:
            listed = server.json("/v1/models")["data"]
            models = {str(each["id"]): int(each.get("max_model_len") or 0) or None for each in listed}
        except (LookupError, TypeError, ValueError):
            raise RequestFailed(f"{server.url}/v1/models is not a list of models") from None
        try:
            release = str(server.json("/version")["version"])
        except (RequestFailed, LookupError, TypeError):
            release = None  # A gateway may pass on only /v1.
        page = server.metrics()

        def setting(name: str) -> int | None:
            values = page.labels("vllm:cache_config_info", name)
            return max(map(int, filter(str.isdecimal, values)), default=0) or None

        return cls(
            server.url,
            release,
            models,
            setting("block_size"),
            setting("sliding_window"),
            max(page.labels("kv_patches_info", "version"), default=None),
            page.labels("kv_patches_applied", "patch"),
            page.labels("kv_patches_active", "patch"),
        )

    def __str__(self) -> str:
        if self.version:
            package = f"kv-patches {self.version}; active: {', '.join(self.active) or 'none'}"
        elif self.patches:
            package = f"kv-patches of unknown version; applied: {', '.join(self.patches)}"
        else:
            package = "no kv-patches in its /metrics"
        return printable(f"{self.url}, vllm {self.vllm or 'of unknown version'}, {package}")
