"""The package's logger. As a child of vLLM's, it writes in the engine's format and at its level."""

import logging
import sys
from collections.abc import Callable

from kv_patches.runtime.wrapping import wrap

logger = logging.getLogger("vllm.kv_patches")

_CONFIGURE = "_configure_vllm_root_logger"
_held: list[str] = []


def announce(line: str) -> None:
    """Logs a start-up line. The newest vLLM loads plugins before its log is set up, so the line may wait."""
    engine_log = sys.modules.get("vllm.logger")
    too_early = getattr(engine_log, "_last_configured_logging_config", True) is None
    if logger.isEnabledFor(logging.INFO) or not (too_early and hasattr(engine_log, _CONFIGURE)):
        logger.info("%s", line)
        return
    if not _held:
        wrap(engine_log, _CONFIGURE, _then_announce)
    _held.append(line)


def _then_announce(configure: Callable[..., None]) -> None:
    configure()
    while _held:
        logger.info("%s", _held.pop(0))
