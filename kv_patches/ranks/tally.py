"""Which ranks have reported each transfer that is not yet finished.

1. A rank counts once for a transfer, however often it reports it.
2. A transfer that is forgotten leaves nothing behind, so a request can load a second time.
"""

from collections.abc import Iterable


class Tally:
    def __init__(self) -> None:
        self._heard: dict[str, set[int]] = {}

    def hear(self, rank: int, request_ids: Iterable[str]) -> set[str]:
        """Returns those of the requests that this rank has reported before."""
        repeats = set()
        for request_id in request_ids:
            ranks = self._heard.get(request_id)
            if ranks is None:
                self._heard[request_id] = {rank}
            elif rank in ranks:
                repeats.add(request_id)
            else:
                ranks.add(rank)
        return repeats

    def heard(self, request_id: str) -> set[int]:
        return self._heard.get(request_id, set())

    def forget(self, request_id: str) -> None:
        self._heard.pop(request_id, None)
