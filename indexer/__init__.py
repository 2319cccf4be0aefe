"""What each worker has cached, from its events. This module is all that other packages may use.

Events reach an `Index` through a `Follower` or a `Stream`, and a `Matcher` scores a `Prompt`
against it. Beside it, `indexer.kernel` offers the compiled loops over bytes and tokens.
"""

from indexer.blocks.index import BYTES_PER_BLOCK, Index, Matcher
from indexer.blocks.predictions import Claim
from indexer.blocks.rank import EngineTraits
from indexer.blocks.tables import ANY_TIER, EXPECTED, NO_MATCH, ON_GPU, WITH_CPU, Match
from indexer.events.decode import (
    DECODE_ERRORS,
    BadBatch,
    as_msgpack,
    decode_batch,
    decode_event,
    decode_json_batch,
)
from indexer.events.extra_keys import SALT_TAG, multimodal_hash
from indexer.events.model import Batch, Event, Outcome, Removed, Shape, Skipped, Stored, Tier
from indexer.ingest.follower import Follower, Source
from indexer.ingest.keyed import as_keys_in_slices, lacks_known_keys
from indexer.ingest.snapshot import BadSnapshot, Snapshot, SnapshotReader, capture
from indexer.ingest.stream import Stream, TooManyRanks, WorkerStreams
from indexer.ingest.subscriber import BadEndpoint, new_context
from indexer.keys.identity import Salt, read_salt
from indexer.keys.prompt import Media, Prompt
from indexer.pools.layout import PoolLayout
from indexer.pools.master import Pools
