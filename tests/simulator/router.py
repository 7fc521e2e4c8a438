"""In place of a router and its clients."""

from dataclasses import dataclass
from functools import partial

from nixl_connector.handoff.names import STRIDE_TOKENS
from nixl_connector.handoff.ticket import Ticket
from tests.simulator.engine import MAX_PROMPT_TOKENS
from tests.simulator.loop import Gate, Queue
from tests.simulator.scheduler import OUTPUT_TOKEN, Request

PROMPT_TOKENS = (3, 17, 33, 50, 65, 70, 97, 140)


@dataclass(eq=False, repr=False)
class Job:
    """One client's request."""

    name: str
    prompt: tuple
    decode_prompt: tuple
    due_tokens: int | None  # Where a load should end if nothing goes wrong. None: either will do.
    has_next_turn: bool = False
    last_turn: Ticket | None = None
    decoder: object = None  # By default any.
    decoded: Request | None = None
    is_ticket_late: bool = False  # It reaches the decoder after its hold has expired.
    prefilled: Request | None = None


class Router:
    def __init__(self, world):
        self._world, self._loop = world, world.loop
        self.is_concurrent = self._loop.pick((False, True))
        self.is_stock = self.is_concurrent and self._loop.pick((False, True))  # As vllm-router.
        self._tickets, self._late_jobs = [], []
        self.jobs = []
        self.legs = []  # (engine, request)

    @property
    def open_legs(self):
        sent = [request for engine, request in self.legs if not (request.outcome or engine.is_dead)]
        return sent + [job.name for job in self._late_jobs if job.decoded is None]

    def submit(self, *, plain=False, decoder=None):
        pick, name = self._loop.pick, f"job{len(self.jobs)}"
        if self.jobs and not plain and self._loop.random() < 0.3:
            prompt = pick(self.jobs).prompt
        else:
            prompt = (len(self.jobs),) * pick(PROMPT_TOKENS)
        if self._world.sharing and not plain:
            prompt = self._world.sharing.draw_prompt()
        job = Job(name, prompt, prompt, len(prompt) - self._world.kept_back_tokens, decoder=decoder)
        self.jobs.append(job)
        if not (plain or self.is_concurrent) and self._loop.random() < 0.2:
            self._edit(job)
        job.has_next_turn = not plain and self._world.keeps_conversations
        self._later(self._prefill, job)
        return job

    def submit_in_turn(self, prompt, prefiller, decoder, *, is_ticket_late=False):
        """One leg after the other, whichever router this is."""
        job = Job("last", prompt, prompt, None, decoder=decoder, is_ticket_late=is_ticket_late)
        job.prefilled = Request("last-p", prompt, is_prefill=True, on_finish=partial(self._prefilled, job))
        self._send(prefiller, job.prefilled)
        return job

    def submit_whole(self, prompt, engine, hints=()):
        """A request that is no leg: one engine does all of it."""
        request = Request(f"whole{len(self.legs)}", prompt, is_prefill=False, hints=hints)
        self._send(engine, request)
        return request

    def _edit(self, job):
        """The decode leg keeps only so many tokens of the prompt, and may have others after them."""
        kept = self._loop.pick((len(job.prompt), len(job.prompt) - 1, len(job.prompt) // 2 + 1))
        job.decode_prompt = job.prompt[:kept] + (99,) * self._loop.pick((1, 20))
        proven = kept if kept == len(job.prompt) else kept // STRIDE_TOKENS * STRIDE_TOKENS
        job.due_tokens = min(job.due_tokens, proven - self._world.lookahead_tokens)
        if kept < len(job.prompt) and (self._world.model != "full" or not proven):
            job.due_tokens = None

    def _next_turn(self, last, ticket):
        if ticket is None or self._world.faults.strikes("lose ticket"):
            return
        prompt = (*last.decode_prompt, OUTPUT_TOKEN, *(98,) * self._loop.pick((3, 17)))
        if len(prompt) <= MAX_PROMPT_TOKENS:
            # After loading, P has only the window's own blocks, which need not fill D's larger ones.
            due_tokens = len(prompt) - self._world.kept_back_tokens if self._world.model == "full" else None
            self.jobs.append(Job(f"{last.name}-next", prompt, prompt, due_tokens, last_turn=ticket))
            self._later(self._prefill, self.jobs[-1])

    def _later(self, action, *arguments, after_s=0):
        delay = Gate(self._loop.now + after_s)
        Queue(self._loop, "router", lambda work: work(), delay).put(partial(action, *arguments))

    def _prefill(self, job):
        engine = self._loop.pick(self._world.prefillers)
        job.prefilled = request = Request(f"{job.name}-p", job.prompt, is_prefill=True, ticket=job.last_turn)
        request.hints = self._world.sharing.draw_hints() if self._world.sharing else ()
        if self.is_stock:
            request.shared_id = f"{self.jobs.index(job):032x}"
            request.is_rejected = self._world.faults.strikes("reject prefill")
            self._later(self._decode, job, Ticket(engine.address, is_only=True, shared_id=request.shared_id))
        elif self.is_concurrent:
            self._later(self._decode, job, Ticket(engine.address))
        else:
            request.on_finish = partial(self._prefilled, job)
        self._later(self._send, engine, request)

    def _prefilled(self, job, ticket):
        faults = self._world.faults
        if ticket is None or faults.strikes("lose ticket"):
            return
        self._tickets.append(ticket)
        if faults.strikes("reuse ticket"):
            self._later(self._decode, Job(f"{job.name}-again", job.prompt, job.prompt, None), ticket)
        ticket = self._loop.pick(self._tickets) if faults.strikes("swap ticket") else ticket
        if job.is_ticket_late or faults.strikes("late ticket"):
            self._late_jobs.append(job)
            self._later(self._decode, job, ticket, after_s=2 * self._world.settings.kv_lease_duration)
        else:
            self._later(self._decode, job, ticket)

    def _decode(self, job, ticket):
        engine = job.decoder or self._loop.pick(self._world.decoders)
        job.decoded = request = Request(f"{job.name}-d", job.decode_prompt, is_prefill=False, ticket=ticket)
        if job.has_next_turn:  # It gets no prefix hit, as this model of a scheduler has no KV for one.
            request.keeps_conversation, request.on_finish = True, partial(self._next_turn, job)
        elif self._world.model != "state" and self._loop.random() < 0.25:
            blocks = (len(job.decode_prompt) - 1) // engine.cache.block_tokens
            request.local_tokens = self._loop.pick(range(blocks + 1)) * engine.cache.block_tokens
        request.is_rejected = self._world.faults.strikes("reject")
        self._send(engine, request)

    def _send(self, engine, request):
        self.legs.append((engine, request))
        engine.scheduler.input.put(request)
