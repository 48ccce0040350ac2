"""The check of a hand-off. It comes before any block is allocated, and knows no engine.

A request may ask to load KV (`do_remote_prefill`), and to hand its own off (`do_remote_decode`).

1. The connector hears of either only if this server has that role, and every field that the connector
   reads has its type. Otherwise the request is computed here like any other.
2. One request reads a hand-off: the first that names it. Those with the same prompt get a copy of its KV
   (`samples`). Unequal prompts of a list share one `kv_transfer_params` too, which cannot say whose KV it
   names, so none of them loads.
3. KV is loaded unless the hand-off shows that it is another prompt's or has another layout. The prompt's
   last token may be missing. KV has no logprobs, so a request for those of its prompt loads none.
4. A request that could load, and must not, has the prefill server's blocks released.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from kv_patches.engine.added_fields import LISTED, REPEAT, REPEATS, SAMPLE, SAMPLES
from kv_patches.transfer.handoff import fields, fingerprint
from kv_patches.transfer.handoff.fields import Fields, Params
from kv_patches.transfer.handoff.fingerprint import Prompt
from kv_patches.transfer.handoff.layouts import Settings

LOAD, HAND_OFF, BLOCKS = "do_remote_prefill", "do_remote_decode", "remote_block_ids"
SERIAL = "serial"
"""In a fingerprint. It tells a new hand-off from an old one with the same request id and the same blocks."""
REMEMBERED = 1 << 14
"""How many hand-offs that have ended stay taken."""

Owner = TypeVar("Owner")


class Pairing(Enum):
    """How the two halves of a request find each other."""

    BY_ANSWER = auto()
    """The router passes the prefill server's answer on. Without one, the decode server computes."""
    BY_TRANSFER_ID = auto()
    """The router gives both one `transfer_id`, and the decode server pulls whatever happens."""
    BY_CALLBACK = auto()
    """The decode server allocates, and then has the proxy ask a prefill server, which holds nothing."""


class Extent(NamedTuple):
    """How much KV a hand-off says that it has. None where it does not say."""

    tokens: int | None = None
    blocks: int | None = None
    block_sizes: Sequence[int] = ()
    """The block sizes that the prefill server may have, in rising order."""
    lookahead: int = 0
    """How many slots it may have allocated beyond the prompt."""

    def fitting_sizes(self, wanted: int) -> list[int]:
        return [
            size
            for size in self.block_sizes
            if -(-wanted // size) <= (self.blocks or 0) <= -(-(wanted + self.lookahead) // size)
        ]

    def misfit(self, wanted: int) -> str | None:
        if self.tokens not in (None, wanted):
            return f"the hand-off has {self.tokens} tokens, and this prompt needs {wanted}"
        if self.blocks is not None and not self.fitting_sizes(wanted):
            return f"the hand-off has {self.blocks} blocks, which does not fit a prompt of {wanted} tokens"
        return None


@dataclass(frozen=True)
class Terms:
    """What one connector can do on one server."""

    pairing: Pairing
    role: str
    loads: bool
    hands_off: bool
    load_fields: Fields
    hand_off_fields: Fields = field(default_factory=dict)
    hints: Fields = field(default_factory=dict)
    """Fields that the connector can do without. One of another type is dropped."""
    extent: Callable[[Params, int], Extent] = lambda params, wanted: Extent()
    loads_and_hands_off: bool = False
    """For one request."""
    loads_last_turn: bool = False
    """A prefill server loads what the decode server has kept of a conversation."""
    virtual_fields: Fields | None = None
    """What it needs of a benchmark's `do_virtual` request, which only pretends to load, if it has such."""
    layout: Settings = field(default_factory=dict)
    """More settings that both servers must share, and None for each usual one that the connector converts."""


class Action(Enum):
    LOAD = auto()
    RELEASE = auto()
    """The connector hears of the hand-off, with no token to load."""
    IGNORE = auto()


@dataclass
class Decision:
    load: Action = Action.IGNORE
    hands_off: bool = False
    mistake: str | None = None
    """Why something that was asked for is not done, if a router or a client could do better."""
    is_final: bool = False
    """True for a virtual load, which moves no KV, so that its hand-off is neither claimed nor compared."""

    def hidden(self, pairing: Pairing) -> tuple[str, ...] | None:
        """The fields that the connector must not see. None stands for all."""
        if self.load is not Action.IGNORE:
            return () if self.hands_off else (HAND_OFF,)
        if not self.hands_off:
            return None
        return (LOAD, BLOCKS) if pairing is Pairing.BY_ANSWER else (LOAD,)


def is_hand_off(params: object) -> bool:
    return isinstance(params, dict) and bool(params.get(LOAD) or params.get(HAND_OFF))


def _count(params: Params, note: str) -> int:
    """The count in one of the API server's notes. It is checked, since a client can write a note too."""
    count = params.get(note)
    return count if type(count) is int and count > 0 else 1


def readers(params: Params) -> int:
    """How many requests of the body have this hand-off and this prompt."""
    return _count(params, SAMPLES) * _count(params, REPEATS)


def _is_offering(pairing: Pairing, params: Params) -> bool:
    """Whether this is the request of its body that hands off."""
    if pairing is Pairing.BY_CALLBACK:
        return not (params.get(LISTED) or params.get(REPEATS))
    # A router waits for the whole answer, and blocks that are held meanwhile may keep the other samples out.
    sample, repeat = _count(params, SAMPLES) - 1, _count(params, REPEATS) - 1
    if pairing is Pairing.BY_ANSWER:
        if params.get(LISTED):
            return False
        repeat = 0  # The answer has the hand-off of its first prompt.
    return (params.get(SAMPLE, sample), params.get(REPEAT, 0)) == (sample, repeat)


def asks_to_load(terms: Terms, params: Params) -> bool:
    return bool(params.get(LOAD) or (terms.loads_last_turn and params.get(HAND_OFF) and params.get(BLOCKS)))


def on_arrival(terms: Terms, params: Params, must_be_computed: bool = False) -> Decision:
    """What a request may do, as far as its own parameters and the server's role decide that."""
    if params.get(LOAD) and params.get("do_virtual") and terms.virtual_fields is not None:
        mistake = _objection(terms, terms.loads, params, terms.virtual_fields, LOAD)
        return Decision(Action.IGNORE if mistake else Action.LOAD, mistake=mistake, is_final=True)
    decision = Decision()
    # The proxy finds a body by the id of its first prompt.
    is_lost = terms.pairing is Pairing.BY_CALLBACK and REPEATS in params
    is_ambiguous = is_lost or bool(params.get(LISTED))
    if asks_to_load(terms, params):
        decision.mistake = _objection(terms, terms.loads, params, terms.load_fields, LOAD)
        if not (decision.mistake or is_ambiguous or must_be_computed):
            decision.load = Action.LOAD
        elif not decision.mistake and terms.pairing is not Pairing.BY_CALLBACK:
            decision.load = Action.RELEASE
    if params.get(HAND_OFF):
        mistake = _objection(terms, terms.hands_off, params, terms.hand_off_fields, HAND_OFF)
        if decision.load is not Action.IGNORE and not terms.loads_and_hands_off:
            mistake = mistake or f"this connector cannot do both {LOAD} and {HAND_OFF} for one request"
        decision.hands_off = not mistake and _is_offering(terms.pairing, params)
        decision.mistake = decision.mistake or mistake
    if not (params.get(LOAD) or decision.hands_off):
        decision.load = Action.IGNORE  # The last turn is loaded only under HAND_OFF.
    return decision


def _objection(terms: Terms, has_role: bool, params: Params, listed: Fields, flag: str) -> str | None:
    return fields.malformed(params, listed) if has_role else f"{flag} is not for a {terms.role}"


def loadable(terms: Terms, params: Params, wanted: int, length: int) -> int:
    """How many of the `wanted` tokens to load: one less if a router has appended the prefill leg's token."""
    if wanted != length or wanted == 1 or terms.pairing is not Pairing.BY_ANSWER:
        return wanted
    if offer := params.get(fingerprint.FIELD):
        return wanted - (str(wanted - 1) in offer)
    is_short = terms.extent(params, wanted).misfit(wanted) is not None
    return wanted - (is_short and not terms.extent(params, wanted - 1).misfit(wanted - 1))


def misfit(terms: Terms, params: Params, wanted: int, prompt: Callable[[], Prompt]) -> str | None:
    """Why the hand-off is not the KV of the request's first `wanted` tokens. None if nothing shows that."""
    extent, offer = terms.extent(params, wanted), params.get(fingerprint.FIELD)
    offer = offer if terms.pairing is Pairing.BY_ANSWER else None
    covered, theirs = wanted, extent.tokens or 0
    if extent.blocks and theirs > wanted:
        # This server computes more of the prompt's end than the other has left out. Or a prefill leg has
        # gone on past its prompt, or so has the last turn. Blocks are paired from the end.
        covered = min(theirs, len(prompt().tokens))
        if covered == theirs or offer or not params.get(LOAD):
            extent = extent._replace(tokens=None, block_sizes=extent.fitting_sizes(theirs)[-1:], lookahead=0)
    if (reason := extent.misfit(wanted)) or offer is None:
        return reason
    if not fingerprint.of_blocks(fields.block_tables(params[BLOCKS])).items() <= offer.items():
        return f"{BLOCKS} is not what the prefill server gave"
    return fingerprint.mismatch(offer, fingerprint.needed(prompt(), covered))


def name_of(terms: Terms, params: Params) -> Hashable:
    """A key for a well-formed hand-off. The request id is not enough, since a server may use it again."""
    if terms.pairing is Pairing.BY_TRANSFER_ID:
        return hash(params["transfer_id"])
    tables = map(tuple, fields.block_tables(params[BLOCKS]))
    lease = str(params.get("remote_blocks_expiry_time"))
    serial = (params.get(fingerprint.FIELD) or {}).get(SERIAL)
    return hash((params["remote_engine_id"], params["remote_request_id"], lease, serial, *tables))


class Claims(Generic[Owner]):
    """Which request owns each hand-off: the first that names it."""

    def __init__(self) -> None:
        self._owners: WeakValueDictionary[Hashable, Owner] = WeakValueDictionary()
        self._ended: OrderedDict[Hashable, None] = OrderedDict()

    def take(self, name: Hashable, owner: Owner) -> bool:
        return name not in self._ended and self._owners.setdefault(name, owner) is owner

    def owner(self, name: Hashable) -> Owner | None:
        return self._owners.get(name)

    def end(self, name: Hashable, stays_taken: bool) -> None:
        del self._owners[name]
        if stays_taken:
            self._ended[name] = None
        if len(self._ended) > REMEMBERED:
            self._ended.popitem(last=False)
