"""Retrying, apart from others like it, a request that was aboard several crashes.

A worker has one place for such a request, which it gives to one gateway at a time. So when it dies
during a trial, there is one suspect, however many gateways there are.
"""

from gateway.pool.member import Member
from gateway.pool.ticket import Ticket
from protocol.wire import AskTrial, EndTrial

SUSPECT_CRASHES = 2  # one crash is any worker's bad luck, and its requests all resume at once


class Trial:
    def __init__(self) -> None:
        self._member: Member | None = None  # whose place this gateway waits for or holds
        self._suspect: Ticket | None = None

    @property
    def idle(self) -> bool:
        return self._member is None

    def ask(self, member: Member) -> None:
        self._member = member
        member.send(AskTrial())

    def begin(self, suspect: Ticket) -> None:
        self._suspect = suspect

    def end(self) -> None:
        if self._member:
            self._member.send(EndTrial())
        self._member = self._suspect = None

    def review(self) -> bool:
        """End it if the suspect has advanced or left, and say whether it has."""
        member, suspect = self._member, self._suspect
        if member is None or suspect is None:
            return False
        if suspect.crashes and member.cargo.tickets.get(suspect.number) is suspect:
            return False
        self.end()
        return True

    def interrupted(self, member: Member) -> Ticket | None:
        """The connection to `member` has ended. Returns the ticket that was on trial there."""
        if member is not self._member:
            return None
        suspect, self._member, self._suspect = self._suspect, None, None
        return suspect
