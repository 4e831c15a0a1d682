"""What every pooling route calls: one internal request in, one array of vectors out."""

from array import array
from functools import partial

import numpy as np

from trunkline.gateway.admission import Admission
from trunkline.gateway.core import Core
from trunkline.gateway.errors import ApiError
from trunkline.gateway.pool.routing import Route
from trunkline.gateway.pooling.request import Inputs, PoolingRequest
from trunkline.gateway.pooling.run import Part, PoolingRun, Vectors
from trunkline.gateway.pooling.template import Template
from trunkline.gateway.pooling.tokens import GroupTokenizer
from trunkline.gateway.prompt.files import ModelFiles
from trunkline.gateway.request import Request
from trunkline.gateway.sampling import check_range
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import GROUP_TOKENS, Job, WorkerInfo
from trunkline.shared.pooling import PoolingConfig
from trunkline.shared.settings import Settings

_STEPS_AHEAD = 4  # of each worker, that one request may have sent
_NO_SAMPLING = Sampling(max_tokens=0, seed=0)
_SPREAD, _BY_PREFIX = Route(spread=True), Route()


class PoolingCore:
    def __init__(
        self,
        core: Core,
        admission: Admission,
        files: ModelFiles,
        config: PoolingConfig,
        settings: Settings,
    ) -> None:
        self.config = config
        self.model_name = core.model_name
        self.truncates = settings.pooling.allow_auto_truncate
        self.tokenizer = GroupTokenizer(files.tokenizer, Template(files, config, settings), config)
        self._core = core
        self._admission = admission
        self._reuses_cache = not config.encoder and config.modes == ("lasttoken",)

    async def run(self, request: PoolingRequest) -> PoolingRun:
        """Returns once every vector has come. The caller must close the result."""
        run, info = await self._core.admit(request.common, PoolingRun)
        try:
            check_range("dimensions", request.dimensions, 1, info.vector_size)
            parts = await self._prepare(run, request, info)
            run.check()
            self._admission.charge_prompts(run)
            pool = self._core.pool
            window = max(info.step_tokens, GROUP_TOKENS) * _STEPS_AHEAD * max(pool.ready_workers, 1)
            await run.compute(parts, pool, window, partial(self._finish, request, info.vector_size))
        except BaseException:
            run.close()
            raise
        return run

    async def probe(self, request: Request) -> None:
        (await self.run(PoolingRequest(request, (Inputs(request.prompts, "input"),)))).close()

    async def _prepare(
        self, run: PoolingRun, request: PoolingRequest, info: WorkerInfo
    ) -> list[Part]:
        common, parts = request.common, list[Part]()
        salt, caller = self._core.salt(common), common.caller
        run.lengths = lengths = array("i")
        rows = 0
        for inputs in request.inputs:
            for tokens, texts in await self.tokenizer.groups(inputs, info):
                count, length = len(texts.lengths) // 4, len(tokens) // 4
                job = Job(
                    tokens,
                    length,
                    _NO_SAMPLING,
                    cache_salt=salt,
                    priority=common.priority,
                    tenant=caller.share,
                    batch=caller.batch,
                    texts=texts,
                )
                route = _BY_PREFIX if self._reuses_cache and count == 1 else _SPREAD
                first, rows = rows, rows + (count if self.config.modes else length)
                parts.append(Part(run, job, route, slice(first, rows)))
                lengths.frombytes(texts.lengths)
                run.usage.prompt_tokens += length
        size = min(request.dimensions or self.config.dimensions or 2**31, info.vector_size)
        run.shape = rows, size
        return parts

    def _finish(self, request: PoolingRequest, size: int, data: bytes) -> Vectors:
        config = self.config
        vectors: Vectors = np.frombuffer(data, np.float32).reshape(-1, size)
        if not np.isfinite(vectors).all():
            raise ApiError(
                "The model's numbers overflowed; start the server with --dtype bfloat16.",
                status=500,
            )
        vectors = vectors[:, : request.dimensions]
        if config.labels:
            activation = config.activation if request.activate else "none"
            if activation == "sigmoid":
                vectors = np.exp(-np.logaddexp(0, -vectors))
            elif activation == "softmax":
                vectors = np.exp(vectors - vectors.max(1, keepdims=True))
                vectors /= vectors.sum(1, keepdims=True)
        elif config.normalize if request.normalize is None else request.normalize:
            norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
            vectors = vectors / np.maximum(norms, 1e-12)[:, None]
        # sentence-transformers cuts to a checkpoint's own `truncate_dim` after it has normalized.
        return vectors[:, : request.dimensions or config.dimensions]
