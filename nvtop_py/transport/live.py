"""Any number of live nodes as one stream, on one thread and one descriptor. No node waits for another."""

import resource
import select
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import structs

from nvtop_py.collectors.options import Options
from nvtop_py.core.errors import UserError
from nvtop_py.core.intervals import interval_for
from nvtop_py.core.polling import readable
from nvtop_py.model.messages import Event, Hello, Sample
from nvtop_py.model.requests import MAX_NTH, Request, SendEvery, request_name
from nvtop_py.transport.allowance import Allowance, flood_reason
from nvtop_py.transport.channel import Channel, Outcome, Route
from nvtop_py.transport.child import reap
from nvtop_py.transport.decoder import StreamDecoder
from nvtop_py.transport.stream import Arrival, Received

FIRST_RETRY_S = 1.0
MAX_RETRY_S = 30.0
REFUSED_RETRY_S = 300.0
# Silence beyond a node's interval, after which its channel is given up and a new one tried.
GIVE_UP_AFTER_S = 30.0
# A server that has not said hello by then goes by its address.
NAMING_TIMEOUT_S = 1.0
# Starting a process takes a millisecond or two, and keys must be answered in between.
OPENING_BUDGET_S = 0.03
# Likewise for reading. The kernel takes the waiting descriptors in turn, so many at a time.
READING_BUDGET_S = 0.015
READS_AT_ONCE = 64
# Lag up to this is within what a node may be late by. More is told as a `behind` event.
MAX_LAG_S = 1.0
_MAINTAIN_EVERY_S = 0.25
# If the upkeep comes this much too late, the viewer itself has stood still.
_STOOD_STILL_S = 2.0
_FAILING_POLL_S = 0.01


class _Peer:
    """A node and the state of its connection."""

    def __init__(self, name: str, route: Route) -> None:
        self.name = name  # as its route knows it
        self.shown = name
        self.route = route
        self.attempt: _Attempt | None = None
        self.decoder = StreamDecoder()
        self.allowance = Allowance(0.0)
        self.interval_s = 1.0
        self.requests: tuple[str, ...] = ()  # those that its collector answers
        self.opened_s = 0.0
        self.last_seen_s = 0.0
        self.retry_s: float | None = 0.0  # when to try next; None once it has ended
        self.failures = 0


class _Attempt:
    """An open channel, and the nodes that still send through it."""

    channel: Channel

    def __init__(self, peers: Iterable[_Peer]) -> None:
        self.peers = {peer.name: peer for peer in peers}


class LiveStream:
    """A `CollectorStream` that starts its collectors at once, and starts them again when they fail."""

    def __init__(self, routes: Sequence[Route], options: Options) -> None:
        self.options = options
        self._peers = {name: _Peer(name, route) for route in routes for name in route.nodes}
        _allow_descriptors(len(routes))
        self._epoll = select.epoll()
        self._attempts: dict[int, _Attempt] = {}  # by descriptor
        self._failing: set[_Attempt] = set()
        self._arrivals: list[Arrival] = []
        self._finishing = False
        self._opening = False  # some nodes are due to be connected to, and have had to wait
        self._polled_s, self._lag_s = self.now_s(), 0.0
        self._maintain_at_s = 0.0
        self._maintain()
        self._learn_names()

    @property
    def expected(self) -> Sequence[str]:
        return [peer.shown for peer in self._peers.values()]

    def is_local(self, node: str) -> bool:
        return node in self._peers and node in self._peers[node].route.local

    def now_s(self) -> float:
        return time.monotonic()

    def fileno(self) -> int:
        return self._epoll.fileno()

    def poll(self, timeout_s: float) -> list[Arrival]:
        deadline_s = self.now_s() + timeout_s
        while True:
            wait_s = 0.0 if self._arrivals else min(deadline_s, self._maintain_at_s) - self.now_s()
            wait_s = min(wait_s, _FAILING_POLL_S) if self._failing else wait_s
            self._read(max(wait_s, 0))
            self._drop_failed()
            if self.now_s() >= self._maintain_at_s:
                self._maintain()
            if self._arrivals or self.now_s() >= deadline_s:
                arrivals, self._arrivals = self._arrivals, []
                return arrivals

    def request(self, node: str, request: Request) -> bool:
        peer = self._peers.get(node)
        if peer is None or peer.attempt is None or request_name(type(request)) not in peer.requests:
            return False
        return peer.attempt.channel.request(peer.name, request)

    def restart(self, options: Options) -> None:
        self.options = options
        for peer in self._peers.values():
            self._detach(peer)
            peer.failures = 0
            peer.retry_s = None if peer.retry_s is None else 0.0
        self._maintain()

    def finish(self, timeout_s: float = 5.0) -> list[Arrival]:
        """Ask every collector to end; returns all that was still to come, their last samples included."""
        self._finishing = True
        for name in self._peers:
            self.request(name, SendEvery(1))
        for attempt in set(self._attempts.values()):
            attempt.channel.finish()
        deadline_s = self.now_s() + timeout_s
        arrivals = self.poll(0)
        while any(peer.attempt for peer in self._peers.values()) and self.now_s() < deadline_s:
            arrivals += self.poll(min(deadline_s - self.now_s(), _MAINTAIN_EVERY_S))
        return arrivals

    def close(self) -> None:
        for peer in self._peers.values():
            self._detach(peer)
        self._epoll.close()
        while reap():
            time.sleep(0.005)

    def _learn_names(self) -> None:
        """Waits briefly for servers to say their host names. A node cannot be renamed later."""
        unnamed = {name for name, peer in self._peers.items() if peer.route.names_itself}
        taken = set(self._peers)
        deadline_s = self.now_s() + NAMING_TIMEOUT_S
        early: list[Arrival] = []
        while unnamed and self.now_s() < deadline_s:
            early += (arrivals := self.poll(deadline_s - self.now_s()))
            hosts = {a.node: a.message.host for a in arrivals if isinstance(a.message, Hello)}
            for name in unnamed.intersection(arrival.node for arrival in arrivals):
                unnamed.remove(name)
                if (host := hosts.get(name)) and host not in taken:
                    taken.add(host)
                    self._peers[name].shown = host
        shown = {name: peer.shown for name, peer in self._peers.items()}
        self._arrivals[:0] = [
            arrival._replace(node=shown.get(arrival.node, arrival.node)) for arrival in early
        ]

    def _read(self, wait_s: float) -> None:
        """Reads until nothing is left or the time is up, and keeps count of how far behind that leaves us.

        A sample of every node makes up for one interval. So however slow we are, a sound node is heard once
        in each interval that counts, and a silent one is still noticed.
        """
        ready = self._epoll.poll(wait_s, READS_AT_ONCE)
        began_s, first, heard = self.now_s(), len(self._arrivals), set[_Peer]()
        while ready:
            for descriptor, attempt in [(number, self._attempts[number]) for number, _ in ready]:
                if self._attempts.get(descriptor) is attempt:  # it may have been closed in this very round
                    self._receive(attempt, descriptor, began_s, heard)
            if self.now_s() >= began_s + READING_BUDGET_S:
                break
            ready = self._epoll.poll(0, READS_AT_ONCE)
        if 1 < len(heard) < len(self._arrivals) - first:
            self._arrivals[first:] = _in_turns(self._arrivals[first:])
        spent_s, self._polled_s = min(self.now_s() - self._polled_s, _STOOD_STILL_S), self.now_s()
        made_up_s = 0 if self._opening else sum(peer.interval_s for peer in heard) / max(len(self._peers), 1)
        # Asking epoll itself would send a descriptor to the back of its queue.
        behind = self._opening or (ready and readable([self.fileno()], 0))
        self._lag_s = max(self._lag_s + spent_s - made_up_s, 0) if behind else 0.0
        if self._lag_s > MAX_LAG_S:
            self._excuse(self._lag_s)
            event, self._lag_s = Event("behind", time.time(), code=round(1000 * self._lag_s)), 0.0
            self._arrivals.append(Arrival(self.expected[0], event, self._polled_s))

    def _excuse(self, seconds: float) -> None:
        """That time is no node's silence."""
        now_s = self.now_s()
        for peer in self._peers.values():
            peer.last_seen_s = min(peer.last_seen_s + seconds, now_s)

    def _receive(self, attempt: _Attempt, descriptor: int, now_s: float, heard: set[_Peer]) -> None:
        for name, data in attempt.channel.receive(descriptor):
            if (peer := attempt.peers.get(name)) is None:
                continue
            for message, line in peer.decoder.decode(data):
                if not peer.allowance.admits(message, len(line), now_s):
                    self._drop(peer, Outcome(flood_reason(message)))
                    break
                if isinstance(message, Sample):
                    peer.last_seen_s = now_s
                    heard.add(peer)
                elif isinstance(message, Hello):
                    message = self._greeted(peer, message)
                elif isinstance(message, Event) and message.kind in ("ended", "behind"):
                    # A collector also says "ended" when its node shuts down. Only the channel can tell.
                    if self._finishing and message.kind == "ended":
                        self._drop(peer, Outcome("", ended=True))
                        break
                    continue
                self._arrivals.append(Received.of(peer.shown, message, now_s, line))
            if peer.attempt and peer.decoder.fault:
                self._drop(peer, Outcome(peer.decoder.fault))
        if attempt.peers and attempt.channel.failing:
            self._failing.add(attempt)

    def _greeted(self, peer: _Peer, hello: Hello) -> Hello:
        """A server has an interval of its own. One of very many is asked to leave samples out."""
        peer.requests = hello.requests
        nth = min(int(self.options.interval_s / hello.interval_s + 1e-9), MAX_NTH)
        if nth > 1 and interval_for(len(self._peers)) > 1 and self.request(peer.name, SendEvery(nth)):
            hello = structs.replace(hello, interval_s=round(nth * hello.interval_s, 6))
        peer.interval_s = hello.interval_s
        return hello

    def _drop_failed(self) -> None:
        for attempt in list(self._failing):
            for name, outcome in attempt.channel.outcomes().items():
                if peer := attempt.peers.get(name):
                    self._drop(peer, outcome)
            if not attempt.peers or not attempt.channel.failing:
                self._failing.discard(attempt)

    def _maintain(self) -> None:
        """Gives up on silent nodes, and connects to those that are due."""
        now_s = self.now_s()
        late_s, self._maintain_at_s = now_s - self._maintain_at_s, now_s + _MAINTAIN_EVERY_S
        reap()
        if late_s > _STOOD_STILL_S:
            self._excuse(late_s)
        self._opening = False
        for peer in self._peers.values():
            if peer.attempt:
                if now_s - peer.last_seen_s > peer.interval_s + GIVE_UP_AFTER_S:
                    noise = f"; its last words were {peer.decoder.noise!r}" if peer.decoder.noise else ""
                    self._drop(peer, Outcome(f"stopped answering{noise}"))
            elif peer.retry_s is not None and peer.retry_s <= now_s and not self._finishing:
                if self.now_s() - now_s > OPENING_BUDGET_S:
                    self._maintain_at_s, self._opening = now_s, True
                    return
                self._open(peer)

    def _open(self, first: _Peer) -> None:
        together = [] if first.failures else [self._peers[name] for name in first.route.nodes]
        attempt = _Attempt([peer for peer in together if peer.retry_s == 0 and not peer.attempt] or [first])

        def watch(descriptor: int, events: int) -> None:
            if self._attempts.pop(descriptor, None):
                self._epoll.unregister(descriptor)
            if events:
                self._epoll.register(descriptor, events)
                self._attempts[descriptor] = attempt

        for peer in attempt.peers.values():
            peer.decoder, peer.interval_s = StreamDecoder(), self.options.interval_s
            peer.opened_s = peer.last_seen_s = self.now_s()
            peer.allowance = Allowance(peer.opened_s)
        try:
            attempt.channel = first.route.open(list(attempt.peers), self.options, watch)
        except OSError as error:
            reason = f"cannot run {error.filename}: {error.strerror}" if error.filename else str(error)
            for peer in attempt.peers.values():
                self._drop(peer, Outcome(reason))
            return
        for peer in attempt.peers.values():
            peer.attempt = attempt

    def _drop(self, peer: _Peer, outcome: Outcome) -> None:
        self._detach(peer)
        now_s = self.now_s()
        # Only a connection that lasted resets the back-off, or one that breaks at once would be hammered.
        peer.failures = 1 if peer.last_seen_s - peer.opened_s > MAX_RETRY_S else peer.failures + 1
        wait_s = min(FIRST_RETRY_S * 2 ** min(peer.failures - 1, 16), MAX_RETRY_S)
        wait_s = REFUSED_RETRY_S if outcome.refused else wait_s
        # Nodes that failed together come back spread out.
        peer.retry_s = None if outcome.ended else now_s + wait_s * (1 - hash(peer.name) % 64 / 256)
        event = Event("ended" if outcome.ended else "lost", time.time(), outcome.reason)
        self._arrivals.append(Arrival(peer.shown, event, now_s))

    def _detach(self, peer: _Peer) -> None:
        if attempt := peer.attempt:
            peer.attempt, peer.requests = None, ()
            del attempt.peers[peer.name]
            if not attempt.peers:
                attempt.channel.close()
                self._failing.discard(attempt)


def _in_turns(arrivals: list[Arrival]) -> list[Arrival]:
    """A backlog comes node by node. The store takes it far faster as one sample of each node at a time."""
    samples: Counter[str] = Counter()

    def turn(arrival: Arrival) -> int:
        earlier = samples[arrival.node]
        samples[arrival.node] += isinstance(arrival.message, Sample)
        return earlier

    return sorted(arrivals, key=turn)


def check_descriptor_limit(channels: int) -> int:
    """Returns how many open files they need."""
    needed = 3 * channels + 128
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed > hard:
        raise UserError(f"{channels:,} nodes need {needed:,} open files; raise 'ulimit -Hn' from {hard:,}")
    return needed


def _allow_descriptors(channels: int) -> None:
    """The usual soft limit of 1,024 open files is too low for some hundreds of nodes."""
    needed = check_descriptor_limit(channels)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
