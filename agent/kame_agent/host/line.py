"""What a way in must provide. `Host.serve(request, line)` does everything else."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, Protocol

from kame_agent.call import Call, CallOptions, Transport
from kame_agent.conversation.events import Event
from kame_agent.phone.line import PhoneLine
from kame_engine.errors import CallError
from kame_engine.frames import Samples

State = Literal["connecting", "live", "away", "ended"]


class Invitation(Protocol):
    """What a line knows of the session that it connects to."""

    id: str
    state: State
    options: CallOptions
    secret: str | None
    """What resumes the call, if it can be resumed."""
    call: Call | None
    """None only for a phone that is picked up to be told that it can't be served."""


class Line(Transport):
    """One caller's connection. Its session calls `connect`, then the transport's methods, and always `close`.

    `frames` and `play` raise `ConnectionError`, or `frames` just ends, once the caller has gone.
    """

    @property
    def hung_up(self) -> bool:
        """Whether the caller ended the call, as against losing the connection. Only a resumable call asks."""
        return True

    @property
    def phones(self) -> Sequence[PhoneLine]:
        """The phones on this line, the caller's first."""
        return ()

    @property
    def has_others(self) -> bool:
        """Whether the call has people who would stay if the caller's phone left."""
        return False

    @abstractmethod
    async def connect(self, session: Invitation) -> None:
        """Pick up or dial, and return once the caller can hear. It is not called for a call that is turned away.

        Raises:
            CallError: The caller was not reached. For a call that we make, the code may be an `Outcome`.
        """

    async def publish(self, event: Event) -> None:
        pass

    async def recite(self, audio: Samples) -> None:
        """Play a recording to the phones while no call is playing, and return once it has been heard."""

    async def explain(self, reason: CallError) -> None:
        """Tell the caller's program why the call is refused or cut short. Phones are told in words, after this."""

    @abstractmethod
    async def close(self, reason: CallError | None) -> None:
        """Let go of the caller. Before `connect` that turns them away, and during it, it stops the ringing."""


class Phone(Line, PhoneLine):
    """A line with one phone on it.

    If `frames` ends during `transfer`, the call gives up its slot while the other phone rings. When `transfer` returns
    False, the call goes on with a new `frames` if the phone `is_connected`, and otherwise ends as `transfer_failed`.
    """

    _press: Callable[[str], None] | None = None

    @property
    def phones(self) -> Sequence[PhoneLine]:
        return (self,)

    def key_arrived(self, key: str) -> None:
        """A subclass calls this with each key that the phone sends."""
        if self._press:
            self._press(key)

    @contextmanager
    def reading_keys(self, press: Callable[[str], None]) -> Iterator[None]:
        self._press = press
        try:
            yield
        finally:
            self._press = None

    @abstractmethod
    async def recite(self, audio: Samples) -> None: ...

    async def close(self, reason: CallError | None) -> None:
        await self.hang_up()
