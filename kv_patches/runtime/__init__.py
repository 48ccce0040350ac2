"""What a patch is, and how patches are selected, checked and applied. It knows no patch."""

from kv_patches.runtime.counters import Intervention
from kv_patches.runtime.engines import ASCEND, OMNI, VLLM
from kv_patches.runtime.faults import Message, Side
from kv_patches.runtime.log import logger
from kv_patches.runtime.patch import Cure, Hook, OtherCure, Patch, own_class
from kv_patches.runtime.rows import Row, Target
from kv_patches.runtime.seams import members
from kv_patches.runtime.signs import Sign, defines, mentions, release
from kv_patches.runtime.wrapping import Forwarder, Inner, state_of, wrap

__all__ = [
    "ASCEND",
    "OMNI",
    "VLLM",
    "Cure",
    "Forwarder",
    "Hook",
    "Inner",
    "Intervention",
    "Message",
    "OtherCure",
    "Patch",
    "Row",
    "Side",
    "Sign",
    "Target",
    "defines",
    "logger",
    "members",
    "mentions",
    "own_class",
    "release",
    "state_of",
    "wrap",
]
