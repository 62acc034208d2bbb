"""Takes a job through its judge, forks the guests that the judge asks for, and stops them all when it must."""

import contextlib
import os
import select
import signal
import socket
from functools import partial

from rl_train_slime.sandbox import judge, packets, scratch, wires
from rl_train_slime.sandbox.budget import TICK_SECONDS, Budget, Stop
from rl_train_slime.sandbox.caller import Caller
from rl_train_slime.sandbox.child import Child
from rl_train_slime.sandbox.confinement import HIGHEST_GIVEN_DESCRIPTOR, Confinement
from rl_train_slime.sandbox.contract import Ending, Guest, Handler, SandboxFault, describe_status

_PLACES = range(HIGHEST_GIVEN_DESCRIPTOR + 1)


class _Judge(Child):
    def __init__(self, confinement: Confinement, handler: Handler) -> None:
        self.control, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with far_end:
            life = partial(judge.serve_jobs, handler)
            super().__init__(confinement.fork(life, {judge.CONTROL_DESCRIPTOR: far_end.fileno()}, judge=True))
        self.control.setblocking(False)  # A judge that reads nothing must not hold up the server.
        self.retired = False

    def tell(self, packet: bytes, descriptors: list[int]) -> None:
        with contextlib.suppress(ConnectionError, BlockingIOError):  # Its death or silence is found out next.
            packets.send(self.control, packet, descriptors)

    def listen(self) -> tuple[bytes, list[int]] | None:
        """Its next request, which is empty if it has hung up. None if there is none within a tick."""
        if not select.select([self.control], [], [], TICK_SECONDS)[0]:
            return None
        try:
            return packets.receive(self.control)
        except ConnectionError:
            return b"", []


class Supervisor:
    """Between jobs there is no guest, and at most the last judge, which does the next job unless it has retired."""

    def __init__(self, handler: Handler, guest: Guest, confinement: Confinement, caller: Caller) -> None:
        self._handler, self._confinement, self._caller = handler, confinement, caller
        self._guest_life = partial(guest, wires.Descriptors(wires.INCOMING, wires.OUTGOING))
        self._judge: _Judge | None = None
        self._guest: Child | None = None

    def run(self, papers: list[int]) -> tuple[str, ...] | None:
        """Do one job. Returns the ending and its reason, unless the judge finished and has reported them itself."""
        if self._judge and self._judge.has_ended():
            self.close()
        self._judge = self._judge or _Judge(self._confinement, self._handler)
        self._budget = Budget(self._confinement.limits, self._confinement.scratch)
        self._judge.restart_clock()
        self._judge.tell(b"j", papers)
        _close_all(papers)
        stop = None
        try:
            self._follow(self._judge)
        except Stop as reason:
            stop = reason.args
        if stop or self._judge.retired:
            self.close()
        self._confinement.check_complaints()
        scratch.empty(self._confinement.scratch)
        return stop

    def close(self) -> None:
        for child in self._children():
            child.kill()
        if self._judge:
            self._judge.control.close()
        self._judge = self._guest = None

    def _follow(self, current: _Judge) -> None:
        while True:
            self._check_if_due()
            if heard := current.listen():
                request, descriptors = heard
                try:
                    self._grant(current, request[:1], request[1:], descriptors)
                finally:
                    _close_all(descriptors)
                if request.startswith(judge.DONE):
                    return

    def _grant(self, current: _Judge, kind: bytes, rest: bytes, descriptors: list[int]) -> None:
        if kind == judge.START and len(rest) == len(descriptors) and all(place in _PLACES for place in rest):
            self._end_guest()
            given = dict(zip(rest, descriptors, strict=True))
            self._guest = Child(self._confinement.fork(self._guest_life, given, judge=False))
        elif kind == judge.WAIT and self._guest:
            status = self._wait_for(self._guest)
            self._end_guest()
            current.tell(b"%d" % status, [])
        elif kind == judge.ALLOW and rest.isdigit():
            self._budget.allow(int(rest) / 1e6)
        elif kind == judge.RETIRE:
            current.retired = True
        elif kind == judge.DONE:
            self._end_guest()
            self._budget.check_cpu(current)
        elif kind:
            raise Stop(Ending.ABORTED, "wrote to the sandbox's own connection")
        else:
            status = self._wait_for(current)
            self._budget.check_cpu(current)
            raise Stop(Ending.ABORTED, describe_status(status))

    def _wait_for(self, child: Child) -> int:
        while not child.has_ended():
            self._check_if_due()
            signal.sigtimedwait([signal.SIGCHLD], TICK_SECONDS)
        if child.status is None or child.status == -signal.SIGKILL:
            raise SandboxFault("a child was killed from outside, perhaps because the host is out of memory")
        return child.status

    def _end_guest(self) -> None:
        if guest := self._guest:
            self._guest = None
            guest.kill()
            self._budget.charge(guest)

    def _check_if_due(self) -> None:
        if self._budget.is_due():
            self._caller.keep_waiting()
            self._budget.check(self._children())

    def _children(self) -> list[Child]:
        return [child for child in (self._judge, self._guest) if child and child.status is None]


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
