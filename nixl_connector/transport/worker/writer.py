"""A source worker's writes. Each claimed part is sent in pieces, gathered into a slot if that is faster."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from nixl_connector.config import TransferPath
from nixl_connector.handoff import orders, wire
from nixl_connector.layout.extents import Extents, Runs
from nixl_connector.layout.planner import Lane
from nixl_connector.transport.worker.device import Task
from nixl_connector.transport.worker.nixl_agent import Memory, NixlAgent, TransportError
from nixl_connector.transport.worker.staging import Staging

# Enough to gather one while others are on the wire. More would only delay the first one's landing.
MAX_PIECES_PER_PEER = 3
# A piece that has been on the wire this long gives up its slot to a peer that has none, and is sent again.
STALLED_S = 2.0


@dataclass(slots=True, eq=False)
class Job:
    order: orders.WritePart
    abandoned: bool = False
    pieces_left: int = 1
    resends: int = 0
    gathered: bool = False
    descriptors: int = 0
    post_s: float = 0.0
    checksum: int | None = None
    error: Exception | None = None


@dataclass(slots=True, eq=False)
class Link:
    """This worker's side of a session with a target."""

    info: wire.EngineInfo
    lanes: tuple[Lane, ...]
    verify: bool
    peers: dict[int, str] = field(default_factory=dict)  # NIXL's names, by target rank.
    cost: wire.LinkCost | None = None
    jobs: set[Job] = field(default_factory=set)
    # (job, piece), where the piece is None until the job has been cut into pieces.
    queue: deque[tuple[Job, tuple[Extents, Runs] | None]] = field(default_factory=deque)
    pieces: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class _Loan:
    """A slot whose piece is on the wire."""

    job: Job
    slot: int
    stalled_at: float


class Writer:
    def __init__(
        self,
        nixl: NixlAgent,
        staging: Staging,
        path: TransferPath,
        report: Callable[[orders.WriteFinished], None],
    ) -> None:
        self._nixl, self._staging, self._path, self._report = nixl, staging, path, report
        self._busy: dict[Link, None] = {}
        self._loans: dict[_Loan, None] = {}

    def add(self, link: Link, order: orders.WritePart) -> None:
        job = Job(order)
        link.jobs.add(job)
        link.queue.append((job, None))
        self._busy[link] = None

    def abandon(self, link: Link, lease: int) -> None:
        for job in link.jobs:
            if job.order.claim.lease == lease:
                job.abandoned = True
        # Take their slots back now: the bytes will not be used, and a write to a frozen peer never ends.
        for loan in [loan for loan in self._loans if loan.job.abandoned]:
            self._recall(loan)
        queue, link.queue = link.queue, deque(entry for entry in link.queue if not entry[0].abandoned)
        for job, _ in queue:
            if job.abandoned:
                self._finish_piece(link, job)

    def start(self) -> Iterator[Task]:
        """Yield a sending task for the next piece of each peer: one at most, so that peers take turns."""
        for link in list(self._busy):
            if not link.queue:
                del self._busy[link]
            elif link.pieces < MAX_PIECES_PER_PEER:
                job, piece = link.queue[0]
                if piece is None:
                    self._plan(link, job)
                if link.queue and (task := self._start_piece(link)) is not None:
                    yield task

    def _plan(self, link: Link, job: Job) -> None:
        link.queue.popleft()
        try:
            pieces = self._cut(link, job)
        except Exception as error:
            job.error = error
            self._finish_piece(link, job)
        else:
            job.pieces_left = len(pieces)
            link.queue.extendleft((job, piece) for piece in reversed(pieces))

    def _cut(self, link: Link, job: Job) -> list[tuple[Extents, Runs]]:
        claim, staging = job.order.claim, self._staging
        lane, nbytes = link.lanes[claim.lane], claim.part.nbytes
        source, rank = lane.source(claim.part, job.order.blocks), link.info.ranks[lane.target_rank]
        if claim.blocks and rank.cache:
            target = lane.target(claim.part, claim.blocks).runs()
        elif not claim.blocks and 1 <= claim.slot <= rank.slots and nbytes <= rank.slot_bytes:
            target = Runs.single(0, claim.slot * rank.slot_bytes, nbytes)
        else:
            raise ValueError("the claim names memory that its sender did not register")

        if not staging.info.cache or self._path is TransferPath.STAGED:
            job.gathered = True
        elif self._path is TransferPath.AUTO and link.cost is not None and staging.free_send_slots:
            # Gathering saves descriptors only if the source's runs are shorter than the target's.
            run_bytes = lane.source_run_bytes(claim.part, job.order.blocks)
            saves = 2 * run_bytes <= nbytes / len(target)
            job.gathered = saves and link.cost.copy_pays(run_bytes, staging.info.copy_bytes_per_s)
        if not job.gathered or nbytes <= staging.slot_bytes:
            return [(source, target)]
        cuts = [(at, min(at + staging.slot_bytes, nbytes)) for at in range(0, nbytes, staging.slot_bytes)]
        return [(source.slice(*cut), target.slice(*cut)) for cut in cuts]

    def _start_piece(self, link: Link) -> Task | None:
        (job, piece), free, slot = link.queue[0], self._staging.free_send_slots, None
        if piece is None:
            return None
        if job.gathered or link.verify:
            if not free and not link.pieces:
                self._recall_a_stalled_slot()
            if link.pieces >= len(free):  # Leave slots for other peers, in case this one freezes.
                return None
            slot = free.pop()
        link.queue.popleft()
        link.pieces += 1
        return self._send(link, job, *piece, slot)

    def _send(self, link: Link, job: Job, source: Extents, target: Runs, slot: int | None) -> Task:
        loan = None
        try:
            if slot is not None:
                try:
                    yield from self._gather(link, job, source, slot)
                finally:
                    # The wait doubles at each resend, or slow peers could take each other's slots for ever.
                    loan = _Loan(job, slot, time.monotonic() + STALLED_S * 2**job.resends)
                    self._loans[loan] = None
            if not job.abandoned and job.error is None:
                transfer = self._post(link, job, source, target, slot)
                while not self._nixl.is_done(transfer):
                    yield
        except Exception as error:
            if isinstance(error, TransportError):  # Drop the traceback, which keeps the NIXL agent alive.
                error = TransportError(*error.args)
            job.error = job.error if isinstance(job.error, TransportError) else error
        link.pieces -= 1
        spoiled = loan is not None and not self._recall(loan) and job.gathered
        if spoiled and not job.abandoned and job.error is None:
            job.resends += 1
            link.queue.appendleft((job, (source, target)))
            self._busy[link] = None
        else:
            self._finish_piece(link, job)

    def _recall(self, loan: _Loan) -> bool:
        """Free a loan's slot. False if it was freed before: then its write may have sent the wrong bytes."""
        if loan not in self._loans:
            return False
        del self._loans[loan]
        self._staging.free_send_slots.append(loan.slot)
        return True

    def _recall_a_stalled_slot(self) -> None:
        now = time.monotonic()
        if (loan := next((loan for loan in self._loans if loan.stalled_at <= now), None)) is not None:
            self._recall(loan)

    def _gather(self, link: Link, job: Job, source: Extents, slot: int) -> Task:
        packed = self._staging.gather(source, slot)
        checksum = self._staging.checksum(packed) if link.verify else None
        yield from self._staging.device.finish()
        job.checksum = None if checksum is None else int(checksum)

    def _post(self, link: Link, job: Job, source: Extents, target: Runs, slot: int | None) -> int:
        claim, staging, started_at = job.order.claim, self._staging, time.perf_counter()
        target_rank = link.lanes[claim.lane].target_rank
        rank = link.info.ranks[target_rank]
        remote = Memory.of(rank.cache if claim.blocks else [rank.staging])
        if job.gathered and slot is not None:
            local, runs = staging.slot_memory, Runs.single(0, slot * staging.slot_bytes, source.nbytes)
        else:
            local, runs = staging.cache_memory, source.runs()
        transfer, descriptors = self._nixl.write(link.peers[target_rank], local, runs, remote, target)
        job.descriptors += descriptors
        job.post_s += time.perf_counter() - started_at
        return transfer

    def _finish_piece(self, link: Link, job: Job) -> None:
        job.pieces_left -= 1
        if job.pieces_left:
            return
        link.jobs.remove(job)
        claim, whole = job.order.claim, not job.abandoned and job.error is None
        receipt = wire.Receipt(job.gathered, job.descriptors, job.post_s, job.checksum) if whole else None
        broken = isinstance(job.error, TransportError)
        self._report(
            orders.WriteFinished(
                claim.session, claim.ask, receipt, claim.number, str(job.error or ""), broken
            )
        )
