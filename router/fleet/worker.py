"""One engine server, and each of its ranks as somewhere a request can go."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote

from indexer import EngineTraits, Follower, Index, Stream, WorkerStreams
from router.engines.client import WorkerClient
from router.engines.gauges import Gauges
from router.engines.known import ENGINES, UNIDENTIFIED
from router.engines.profile import BOOTSTRAP_PORT, EngineProfile, Facts, Role
from router.fleet.accuracy import Accuracy, Silence
from router.fleet.health import Health
from router.fleet.load.load import Load
from router.fleet.load.speed import Speed
from router.fleet.peering import Peering
from router.fleet.salt_proof import SaltProof
from router.fleet.spec import WorkerSpec
from router.fleet.speculation import Speculation

State = Literal["starting", "warming", "ready", "draining", "paused", "sleeping", "unhealthy"]
RANK_HEADER = "x-data-parallel-rank"
IDENTITY_FIELDS = {"url", "model", "report_mode", "pool"}
_HEADER_SAFE = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")
_LAYOUT_INPUTS = frozenset(["spec", "facts", "gauges", "followers", "warming", "salt_proof"])


def header_text(text: str) -> bytes:
    return quote(text, safe=_HEADER_SAFE).encode()


def identity_of(spec: WorkerSpec, created: str) -> str:
    """Changes exactly when what was indexed for the worker no longer applies."""
    fields = spec.model_dump_json(include=IDENTITY_FIELDS, exclude_defaults=True)
    return hashlib.sha256(f"{spec.name}\0{created}\0{fields}".encode()).hexdigest()[:32]


@dataclass(slots=True)
class RankNumbering:
    """How a worker's server wants a rank named in a request's header."""

    offset: int = 0
    """What to take off the number under which the rank publishes its events."""
    is_in_doubt: bool = False
    is_refused: bool = False
    """Whether the server takes requests only without the header."""


class Target:
    """One data-parallel rank of a worker: the unit that a request is sent to."""

    __slots__ = ("index", "load", "rank", "silence", "speed", "stream", "worker")

    def __init__(self, worker: "Worker", rank: int, stream: Stream) -> None:
        self.worker = worker
        self.rank = rank
        self.stream = stream
        self.index = stream.rank
        self.load = Load()
        self.speed = worker.speed
        self.silence = Silence()

    @property
    def header_rank(self) -> int:
        """The number by which a request asks the worker's server for this rank."""
        return max(0, self.rank - self.worker.numbering.offset)

    @property
    def pin(self) -> dict[str, str]:
        """The headers that send one of the router's own calls to this rank."""
        is_pinned = len(self.worker.targets) > 1 and not self.worker.numbering.is_refused
        return {RANK_HEADER: str(self.header_rank)} if is_pinned else {}


class Worker:
    """Owns what is known of one engine server, and notices changes that affect routing."""

    _layout: tuple[object, ...] | None = None
    """All that the fleet's `Model`s were built from, or None until the worker is whole."""
    peer_group: str | None
    """The group within which it serves and pulls KV, if it has one and its engine can."""

    def __init__(self, spec: WorkerSpec, created: str, index: Index, max_ranks: int) -> None:
        self.spec = spec
        self.id = spec.name
        self.header_id = header_text(self.id)
        self.identity = identity_of(spec, created)
        self.facts: Facts | None = None
        self.salt_proof: SaltProof | None = None
        self.gauges = Gauges()
        self.health = Health(self._note_change)
        self.accuracy = Accuracy()
        self.speculation = Speculation()
        self.speed = Speed()
        self.peering = Peering()
        traits = EngineTraits(counts_copies=spec.report_mode != "full")
        self.streams = WorkerStreams(index, traits, max_ranks)
        self.log_positions: Counter[int] = Counter()
        """By rank, the stamp of the last batch applied from the replicas' log of pushes."""
        self.followers: list[Follower] = []
        self.client: WorkerClient | None = None
        self.numbering = RankNumbering()
        self.unfollowed_ranks: set[int] = set()
        """The ranks whose event socket has gone from the settings or the engine's own list."""
        self.wants_probe = False
        self.warming = False
        self.removed = False
        self.is_unready = False
        """Whether it drains only because its Pod fails its readiness probe, which nobody chose."""
        self.notices: dict[str, str] = {}
        """Problems that other parts have found, by code. Whoever sets one clears it."""
        self._targets: dict[int, Target] = {}
        self._layout = ()
        self._note_change()

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in _LAYOUT_INPUTS and self._layout is not None:
            self._note_change()

    @property
    def state(self) -> State:
        if self.spec.draining:
            return "draining"
        if not self.spec.url:
            return "ready"
        if not self.health.up:
            return "unhealthy" if self.health.error else "starting"
        if self.gauges.asleep:
            return "sleeping"
        return "paused" if self.health.is_paused else "warming" if self.warming else "ready"

    @property
    def engine(self) -> EngineProfile:
        if self.spec.engine:
            return ENGINES[self.spec.engine]
        return (self.facts and self.facts.engine) or UNIDENTIFIED

    @property
    def serves_low_priority_first(self) -> bool:
        return self.engine.low_priority_first or bool(self.facts and self.facts.low_priority_first)

    def honours_salt(self, api: str) -> bool:
        if self.spec.url:
            return self.salt_proof is not None and self.salt_proof.why_not(api) is None
        # A worker that only sends events cannot be tried. Callers bring it requests and salts.
        return api in self.engine.salted_since or not self.spec.engine

    @property
    def awaits_salt_proof(self) -> bool:
        return self.salt_proof is None and self.client is not None and self.state == "ready"

    @property
    def role(self) -> Role:
        return self.facts.role if self.facts and self.spec.role == "both" else self.spec.role

    @property
    def needs_prefiller(self) -> bool:
        """Whether it can serve a request only together with a prefill worker."""
        return self.role == "decode" and not self.engine.decodes_alone

    @property
    def can_serve_pulls(self) -> bool:
        """A pull from a stopped engine stalls, so the first doubt counts. A drain does not."""
        if self.spec.url and not (self.health.up and self.health.passed_last_check):
            return False
        is_stepping = not (self.gauges.asleep or self.health.is_paused or self.health.is_stalled)
        # A process that has ended shows in its event sockets at once, long before a check.
        return is_stepping and all(follower.subscriber.connected for follower in self.followers)

    @property
    def bootstrap_port(self) -> int:
        return self.facts.bootstrap_port if self.facts else BOOTSTRAP_PORT

    @property
    def names(self) -> list[str]:
        """What the base model is served as; the first is its own name."""
        probed = self.facts.names if self.facts else []
        given = self.spec.model
        if not given:
            return probed
        return [given, *(name for name in probed if name != given)] if given in probed else [given]

    @property
    def model(self) -> str | None:
        return next(iter(self.names), None)

    @property
    def adapters(self) -> list[str]:
        return self.facts.adapters if self.facts else []

    @property
    def adapter_slots(self) -> int:
        """How many adapters it runs at once, or 0 if it has none or that is not known."""
        if not (self.facts and self.facts.adapters):
            return 0
        return self.gauges.adapter_slots or self.facts.adapter_slots or self.engine.adapter_slots

    @property
    def adapter_names(self) -> dict[str, str]:
        """Each adapter, by the `model` with which a request gets it from this engine."""
        if not self.engine.prefixes_adapters:
            return {adapter: adapter for adapter in self.adapters}
        return {f"{name}:{adapter}": adapter for name in self.names for adapter in self.adapters}

    @property
    def max_model_len(self) -> int | None:
        return self.facts.max_model_len if self.facts else None

    def fits(self, tokens: int) -> bool:
        return tokens <= (self.max_model_len or tokens)

    @property
    def caches_prefixes(self) -> bool:
        return self.gauges.prefix_caching and (self.facts is None or self.facts.prefix_caching)

    @property
    def capacity_tokens(self) -> int | None:
        probed = self.facts.capacity_tokens if self.facts else None
        return self.spec.capacity_tokens or self.gauges.capacity_tokens or probed

    @property
    def active_requests(self) -> int:
        return sum(target.load.requests for target in self._targets.values())

    @property
    def log_head(self) -> int:
        return max(self.log_positions.values(), default=0)

    def target(self, rank: int) -> Target:
        if rank not in self._targets:
            self._targets[rank] = Target(self, rank, self.streams.get(rank))
        return self._targets[rank]

    @property
    def targets(self) -> list[Target]:
        """The ranks that the server has now. Streams outlast them, and rank 0 always has one."""
        streams = self.streams.by_rank
        named = {follower.source.rank for follower in self.followers}
        if named and self.spec.events is None:  # The engine has listed its own ranks.
            ranks = [rank for rank in streams if rank in named]
        else:
            gone = {rank for rank in self.unfollowed_ranks if rank} - named
            ranks = [rank for rank in streams if rank not in gone or streams[rank].rank.entries]
            if named and 0 not in named and len(ranks) > 1 and not streams[0].batches:
                ranks.remove(0)  # The server is some other rank of a larger group.
        return [self.target(rank) for rank in sorted(ranks)]

    def note_hit(self, predicted: int, actual: int, block_size: int) -> None:
        """A reply has counted the cached tokens of a prompt that events had confirmed."""
        may_lose_block = self.engine.speculation_loses_block_before
        if may_lose_block and self.speculation.note_reply(predicted, actual, block_size):
            self._note_change()

    def _note_change(self) -> None:
        """Have the fleet build its models again, if this worker's part in them has changed."""
        peer = self.spec.peer
        self.peer_group = peer.group if peer and self.engine.pull_apis else None
        traits = self.streams.traits
        probed = self.facts.block_size if self.facts else None
        traits.block_size = self.spec.block_size or self.gauges.block_size or probed
        sources = [follower.source for follower in self.followers]
        fixed_in = self.engine.speculation_loses_block_before
        is_fixed = not fixed_in or (self.facts and self.facts.build.is_at_least(fixed_in))
        self.speculation.is_suspected = self.gauges.speculates and not is_fixed
        traits.recomputes_last_block = self.speculation.loses_last_block
        traits.is_paused = self.health.is_paused and self.engine.announces_only_in_a_step
        sizes = (self.capacity_tokens, traits.block_size, self.adapter_slots)
        hit_rule = (traits.recomputes_last_block, traits.is_paused)
        layout = (self.state, self.spec, self.facts, sources, sizes, hit_rule, self.salt_proof)
        if layout != self._layout:
            self._layout = layout
            self.streams.index.note_relayout()
        traits.clear_drops_every_tier |= self.engine.clear_drops_every_tier

    def hears_events(self, target: Target, now: float) -> bool:
        """Whether events can be expected to confirm what is sent there."""
        batches = target.stream.batches
        if target.silence.is_suspect(batches, now) and self.spec.url:
            return False
        return (
            bool(batches)
            or not self.spec.url
            or any(f.subscriber.connected for f in self.followers)
        )
