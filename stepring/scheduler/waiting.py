"""The requests that have no device blocks, in the order in which they will get them."""

from collections import OrderedDict
from collections.abc import Collection, Iterator

from stepring.scheduler.request import Request


class WaitingQueue:
    def __init__(self) -> None:
        self.held: dict[int, Request] = {}  # until a drain is over
        self._due: OrderedDict[int, Request] = OrderedDict()
        self._is_holding = False

    def __len__(self) -> int:
        return len(self._due) + len(self.held)

    def __iter__(self) -> Iterator[Request]:
        """It may be changed meanwhile."""
        return iter([*self._due.values(), *self.held.values()])

    @property
    def first(self) -> Request | None:
        return next(iter(self._due.values()), None)

    def append(self, request: Request) -> None:
        is_held = self._is_holding and not request.has_begun
        (self.held if is_held else self._due)[request.id] = request

    def prepend(self, request: Request) -> None:
        self._due[request.id] = request
        self._due.move_to_end(request.id, last=False)

    def pop(self, request_id: int) -> Request | None:
        return self._due.pop(request_id, None) or self.held.pop(request_id, None)

    def sort(self, ahead: Collection[int]) -> None:
        """Oldest first, after those with these ids."""
        order = sorted(self._due, key=lambda id_: (id_ not in ahead, id_))
        self._due = OrderedDict((id_, self._due[id_]) for id_ in order)

    def hold(self, queued_too: bool) -> None:
        """Holds back requests that have not begun: later ones, and perhaps those that are here."""
        if not self._is_holding:
            self._is_holding = True
            for request in list(self._due.values()) if queued_too else ():
                self.append(self._due.pop(request.id))

    def release(self) -> None:
        if self._is_holding:
            self._due.update(self.held)
            self.held, self._is_holding = {}, False
