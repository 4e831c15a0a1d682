"""What every dialect calls: one internal request in, one stream of events out."""

import asyncio
import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from typing import NamedTuple, TypeAlias, TypeVar

import orjson
from msgspec.structs import replace

from trunkline.gateway.adapters.catalog import Catalog
from trunkline.gateway.admission import Active, Admission
from trunkline.gateway.checks import check_choices, check_request, prompt_field, refuse_text
from trunkline.gateway.errors import ApiError
from trunkline.gateway.generation import Generation
from trunkline.gateway.images.request_images import RequestImages, TooManyImageTokens
from trunkline.gateway.images.vision import Vision
from trunkline.gateway.output.choice import Choice
from trunkline.gateway.output.token_decoder import TokenDecoder
from trunkline.gateway.pool.pool import Pool
from trunkline.gateway.pool.routing import Route
from trunkline.gateway.prompt.builder import Prompt, PromptBuilder
from trunkline.gateway.prompt.files import ModelFiles
from trunkline.gateway.prompt.tokens import TooManyTokens
from trunkline.gateway.request import Caller, Conversation, Request
from trunkline.gateway.sampling import (
    SamplingDefaults,
    check_ids,
    check_options,
    check_range,
    context_exceeded,
)
from trunkline.protocol.adapters import Adapter
from trunkline.protocol.wire import Cancel, Job, WorkerInfo
from trunkline.shared.adapters import base_names
from trunkline.shared.metrics import Demand, GatewayMetrics
from trunkline.shared.pooling import PoolingConfig
from trunkline.shared.settings import Settings

_MIN_COUNTED_TOKENS = 2**18  # a client may count a prompt in order to learn that it is too long
_FIRST_WORKER_SECONDS = 30
_REPLAYED_PER_TURN = 256  # tokens, in one turn of the loop
_FEW_CHOICES, _CHOICES_PER_TURN = 8, 128
_REQUESTS_PER_TURN = 4  # of those with more than a few choices, for each key
_MAX_UNANSWERED = 512  # choices of one key, before such requests slow down
_WORKER_PATIENCE, _POLL_SECONDS = 0.25, 0.01  # short, as those may be waiting for a grammar

A = TypeVar("A", bound=Active)
_Told: TypeAlias = Callable[[Active], None]
# From a request, its timeout, the metrics, and whom to tell when it is over and when it is closed.
_Make: TypeAlias = Callable[[Request, float | None, GatewayMetrics, _Told, _Told], A]


class _Work(NamedTuple):
    choice: Choice
    job: Job
    route: Route
    pixels: dict[bytes, bytes]


class Core:
    def __init__(
        self,
        settings: Settings,
        files: ModelFiles,
        pool: Pool,
        metrics: GatewayMetrics,
        admission: Admission,
        pooling: PoolingConfig | None = None,
        next_seed: Callable[[], int] | None = None,
    ) -> None:
        self.pooling = pooling  # None if the model generates
        self.model_name = base_names(settings)[0]
        # Its name in the store, which servers of different models may share.
        self.deployment = f"{pool.tokenizer_fingerprint}:{self.model_name}"
        self.catalog = Catalog(base_names(settings))
        self.started_at = int(time.time())
        self.pool = pool
        self.tokenizer = files.tokenizer
        self.decoder = TokenDecoder(files.tokenizer)
        self._tokenizer_size = files.tokenizer.get_vocab_size()
        self.settings = settings.api
        self._patience = min(settings.pool.failover_timeout, _FIRST_WORKER_SECONDS)
        self._metrics = metrics
        self._admission = admission
        self._vision = Vision(settings.media, files.folder, files.tokenizer)
        self.takes_images = self._vision.processor is not None  # if its workers do too
        self._images: dict[Active, RequestImages] = {}
        self._prompts = PromptBuilder(files, settings, self._vision.processor)
        config = files.generation_config if settings.api.sampling_defaults == "model" else {}
        overrides = settings.api.override_generation_config or {}
        self._defaults = SamplingDefaults(
            config | overrides,
            self._prompts.eos_ids,
            next_seed=next_seed,
            processed_logprobs=settings.api.logprobs_mode == "processed_logprobs",
        )
        self.returns_routes = settings.model.enable_return_routed_experts
        self._ids_only = settings.checkpoint.skip_tokenizer_init
        self._running: set[Active] = set()
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_REQUESTS_PER_TURN)
        )
        self._awaiting_worker = 0  # requests, before the first worker has said what it serves
        pool.on_cancel = self._abort_here
        metrics.demand = self._demand

    def close(self) -> None:
        self._prompts.close()
        self._vision.close()

    async def start(self, request: Request) -> Generation:
        """Returns once workers have accepted every choice. The caller must close the result."""
        generation = await self.open(request)
        try:
            await self._submit(generation, self.pool.info or await self.limits())
            await generation.acceptance()
        except BaseException:
            generation.close()
            raise
        return generation

    async def open(self, request: Request) -> Generation:
        """A generation that has its deadline and can be aborted, but has no work yet."""
        self.check_generates()
        request, info = await self._arrive(request)
        check_options(request.options, info.vocab_size)
        check_choices(request, self.settings.top_logprobs)
        if request.options.routes_from is not None and not self.returns_routes:
            message = "`return_routed_experts` needs a server with --enable-return-routed-experts."
            raise ApiError(message, param="return_routed_experts")
        return self._admit(request, Generation)

    async def admit(self, request: Request, make: _Make[A]) -> tuple[A, WorkerInfo]:
        """As `open`, for a request that does not generate."""
        request, info = await self._arrive(request)
        return self._admit(request, make), info

    def check_generates(self) -> None:
        if self.pooling:
            message = f"This model does not generate text. {self.pooling.offer}"
            raise ApiError(message, code="unsupported_task")

    async def _arrive(self, request: Request) -> tuple[Request, WorkerInfo]:
        if receipt := request.caller.receipt:
            receipt.model = request.model or self.model_name
        if self._ids_only:
            refuse_text(request)
        info = self.pool.info
        if info is None:
            self.check_model(request.model)
            self._awaiting_worker += 1
            try:
                info = await self.limits()
            finally:
                self._awaiting_worker -= 1
        # Nothing waits from here on, so an unloading either refuses the request or sees it run.
        if not request.adapter and (adapter := self.catalog.find(request.model, request.lora_path)):
            request = replace(request, adapter=adapter)
        return request, info

    def _admit(self, request: Request, make: _Make[A]) -> A:
        check_request(request)
        timeout = min(filter(None, (request.timeout, self.settings.request_timeout)), default=None)
        generation = make(request, timeout, self._metrics, self._over, self._closed)
        try:
            self._admission.open(generation)
        except ApiError:
            generation.close()
            raise
        self._running.add(generation)
        return generation

    def _over(self, generation: Active) -> None:
        self._running.discard(generation)
        self._admission.over(generation)

    def _closed(self, generation: Active) -> None:
        self._admission.close(generation)
        if images := self._images.pop(generation, None):
            images.close()

    def abort(self, tenant: str, name: str | None) -> None:
        """End the tenant's requests of that name, or all, on every gateway; not batches' lines."""
        self._abort_here(tenant, name)
        self.pool.relay(Cancel(tenant, name))

    def _abort_here(self, tenant: str, name: str | None) -> None:
        for generation in list(self._running):
            request = generation.request
            caller = request.caller
            named = name in (None, request.name, caller.request_id)
            if named and caller.tenant == tenant and not caller.batch:
                generation.abort()

    def _demand(self) -> Demand:
        counts = Counter(held=self._awaiting_worker)
        running: set[str] = set()
        queued: set[str] = set()
        for generation in self._running:
            for stage in generation.stages():
                counts[stage] += 1
                if adapter := generation.request.adapter:
                    (running if stage == "running" else queued).add(adapter.name)
        waiting = counts["held"] + counts["queued"]
        adapters = tuple(sorted(running)), tuple(sorted(queued))
        return Demand(counts["running"], waiting, counts["held"], *adapters)

    async def limits(self) -> WorkerInfo:
        """What the workers serve. A gateway that has just started waits to hear from one."""
        if self.pool.info is None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.pool.wait_ready(), self._patience)
        if self.pool.info is None:
            raise ApiError("No worker is ready yet; try again.", status=503, code="no_worker")
        return self.pool.info

    def check_model(self, name: str | None) -> None:
        self.catalog.find(name)

    def model_of(self, generation: Generation) -> str:
        """The name that its answer bears."""
        adapter = generation.request.adapter
        return adapter.name if adapter else self.model_name

    def adapters_in_use(self) -> set[Adapter]:
        return {adapter for each in self._running if (adapter := each.request.adapter)}

    async def prompt_ids(self, request: Request) -> list[int]:
        """The ids of a request's first prompt, which may be longer than the context."""
        self.check_model(request.model)
        if self._ids_only:
            refuse_text(request)
        info = await self.limits()
        limit = _countable(info)
        request, images = self._vision.open(request, info.images)
        with closing(images) if images else nullcontext():
            prompt = await self._build(request, request.prompts[0], info, limit, images)
        return prompt.ids().tolist()

    async def count_tokens(self, request: Request) -> int:
        return len(await self.prompt_ids(request))

    async def decode(
        self, ids: list[int], *, skip_special: bool = False, field: str = "tokens"
    ) -> str:
        check_ids(field, ids, (await self.limits()).vocab_size)
        # Unlike `decode`, the batch form releases the GIL.
        texts: list[str] = await asyncio.to_thread(self.tokenizer.decode_batch, [ids], skip_special)
        return texts[0]

    async def _submit(self, generation: Generation, info: WorkerInfo) -> None:
        async with generation.in_time() if generation.request.images else nullcontext():
            work = await self._prepare(generation, info)
        generation.check()
        self._admission.charge_prompts(generation)
        generation.choices = [one.choice for one in work]
        if generation.aborted:  # while its prompts were being prepared
            generation.abort()
            return
        if generation.request.answered:
            await self._resume(generation, work[0])
            return
        if generation.request.options.reads_prompt:
            # The other choices then find the prompt cached, and their tokens follow its scores.
            await self._send(generation, [one for one in work if not one.choice.first])
            if work := [one for one in work if one.choice.first]:
                await generation.scoring()
        await self._send(generation, work)

    async def _prepare(self, generation: Generation, info: WorkerInfo) -> list[_Work]:
        request, options = generation.request, generation.request.options
        salt = self.salt(request)
        work: list[_Work] = []
        bad_words: tuple[tuple[int, ...], ...] = ()
        if options.bad_words:
            bad_words = await self._prompts.bad_words(options.bad_words, salt)
            check_ids("bad_words", [max(word) for word in bad_words], info.vocab_size)
        if options.routes_from is not None:
            generation.route_shape = info.routes
        request, images = self._vision.open(request, info.images)
        if images:
            self._images[generation] = images
        for source in request.prompts:
            if work or options.n > _FEW_CHOICES:
                await self._take_turn(request.caller)
            if work and not isinstance(source, Conversation):  # such prompts have the same plan
                plain = replace(request, format=None)
                prompt = await self._build(plain, source, info, info.context_length)
                prompt.plan = work[0].choice.prompt.plan
            else:
                prompt = await self._build(request, source, info, info.context_length, images)
            field = prompt_field(source)
            if not prompt.tokens:
                raise ApiError(
                    f"`{field}` is empty; the model needs a token to go on from.", param=field
                )
            generation.usage.prompt_tokens += len(prompt)
            route = Route(prompt.system_tokens, prompt.first_turn_tokens, request.prompt_cache_key)
            # This refuses a prompt that is too long, so it comes before any decoding.
            samplings = list(self._defaults.resolve(options, prompt, info, field, bad_words))
            check_range("routed_experts_start_len", options.routes_from, 0, len(prompt))
            placed, pixels = await images.decode(prompt.images) if images else ((), {})
            first, routes_from = None, options.routes_from
            for sampling in samplings:
                job = Job(
                    prompt.tokens,
                    len(prompt),
                    sampling,
                    prompt.plan.constraint,
                    salt,
                    request.priority,
                    request.caller.share,
                    adapter=request.adapter,
                    batch=request.caller.batch,
                    boundaries=prompt.boundaries,
                    images=placed,
                    routes_from=routes_from,
                )
                stops = sampling.stop_token_ids
                choice = Choice(len(work), prompt, options, stops, self.decoder, generation, first)
                work.append(_Work(choice, job, route, pixels))
                first, routes_from = first or choice, None if routes_from is None else len(prompt)
        return work

    async def _send(self, generation: Generation, work: list[_Work]) -> None:
        for index, (choice, job, route, pixels) in enumerate(work):
            if index % _CHOICES_PER_TURN == _FEW_CHOICES:
                await self._take_turn(generation.request.caller, _WORKER_PATIENCE)
            if generation.over:
                return
            choice.state = self.pool.submit(job, choice, route, pixels)

    async def _resume(self, generation: Generation, work: _Work) -> None:
        """Give out the events of the tokens so far again, then go on as after a failover."""
        request, (choice, job, route, pixels) = generation.request, work
        choice.accepted()
        for count, token in enumerate(request.answered, 1):
            choice.token(token, None)
            if not count % _REPLAYED_PER_TURN:
                await asyncio.sleep(0)
        if not choice.ended:
            choice.state = self.pool.resume(
                job, choice, route, request.answered, request.weights, pixels
            )
            if outcome := choice.state.outcome():
                choice.state.end(outcome)

    async def _take_turn(self, caller: Caller, patience: float = 0) -> None:
        """However many large requests a key has, only a few advance in one turn of the loop.

        With `patience`, also wait for the workers to take the key's earlier choices, behind which
        another key's request would queue.
        """
        async with self._turns[caller.share]:
            await asyncio.sleep(0)
            while patience > 0 and self.pool.unanswered(caller.share) >= _MAX_UNANSWERED:
                await asyncio.sleep(_POLL_SECONDS)
                patience -= _POLL_SECONDS

    async def _build(
        self,
        request: Request,
        source: Conversation | str | list[int],
        info: WorkerInfo,
        limit: int,
        images: RequestImages | None = None,
    ) -> Prompt:
        if isinstance(source, list):
            check_ids("prompt", source, info.vocab_size)
        elif isinstance(source, Conversation) and source.input_ids:
            check_ids("input_ids", source.input_ids, info.vocab_size)
        if kept := request.options.truncate_prompt:
            limit = _countable(info)
        try:
            prompt = await self._prompts.build(
                request,
                source,
                limit,
                self.salt(request),
                with_boundaries=info.recurrent,
                layouts=await images.measure(limit) if images else (),
            )
        except (TooManyTokens, TooManyImageTokens) as excess:
            problem = "The prompt is far longer than that; shorten it."
            if isinstance(excess, TooManyImageTokens):
                problem = "The images alone take more than that; send fewer or smaller ones."
            raise context_exceeded(info.context_length, problem, prompt_field(source)) from None
        if kept == -1:  # an answer that could never fit is refused, or shortened, later
            room = info.context_length - (request.options.max_tokens or 1)
            kept = room if room > 0 else info.context_length - 1
        if kept:
            prompt = prompt.last(kept)
        if self._tokenizer_size > info.vocab_size:  # added tokens that the model never had
            check_ids(prompt_field(source), prompt.ids(), info.vocab_size)
        return prompt

    def salt(self, request: Request) -> bytes:
        tenant = request.caller.tenant if self.settings.isolate_cache_by_key else ""
        if not tenant and not request.cache_salt:
            return b""
        return hashlib.sha256(orjson.dumps([tenant, request.cache_salt or ""])).digest()


def _countable(info: WorkerInfo) -> int:
    """The most tokens of a text that is to be counted or cut."""
    return max(2 * info.context_length, _MIN_COUNTED_TOKENS)
