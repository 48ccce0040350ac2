"""What a fault leaves in a log. `kv-patches explain` and the symptom table come from these declarations."""

from enum import Enum


class Side(str, Enum):
    """Which server must have a patch. It need not be the one that shows the fault."""

    SAME = "same"
    PREFILL = "prefill"
    DECODE = "decode"
    BOTH = "both"
    SENDER = "sender"
    RECEIVER = "receiver"

    @property
    def words(self) -> str:
        special = {Side.SAME: "the server that shows it", Side.BOTH: "both servers"}
        kind = "stage" if self in (Side.SENDER, Side.RECEIVER) else "server"
        return special.get(self, f"the {self.value} {kind}")


class Message(str):
    """Part of one log line, exactly as the engine writes it. `...` stands for any text.

    A plain string will do for a message that has none of the details.
    """

    connector: str | None
    cause: str
    side: Side | None
    within: str
    unless: str
    is_common: bool

    def __new__(
        cls,
        text: str,
        *,
        connector: str | None = None,
        cause: str = "",
        side: Side | None = None,
        within: str = "",
        unless: str = "",
        is_common: bool = False,
    ) -> "Message":
        """`connector`, `cause` and `side` stand in for those of its patch.

        It counts only if `within`, such as a function's name, is in its line or the last frames of its
        traceback, and only if `unless` is on no later line. One that `is_common` has other sources too,
        so it counts only in a log that shows its connector, or its engine if it has no connector.
        """
        message = super().__new__(cls, text)
        message.connector, message.cause, message.side = connector, cause, side
        message.within, message.unless, message.is_common = within, unless, is_common
        return message
