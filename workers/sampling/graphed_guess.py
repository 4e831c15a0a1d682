"""A `Guess` as one upload and one graph. A step makes several, and launches outlast them."""

import numpy as np

from trunkline.workers.device.transfer import upload_into
from trunkline.workers.runner.cuda import CudaRunner
from trunkline.workers.runner.graphs import Graphs, capture_sizes
from trunkline.workers.runner.interface import Switch
from trunkline.workers.sampling.kernels import sample_words
from trunkline.workers.sampling.sample import NO_MASK, SAMPLE_PARAMS, WORDS, SampleParams
from trunkline.workers.scheduler.plan import Ints


class GraphedGuess:
    def __init__(self, runner: CudaRunner, most: int) -> None:
        """For up to `most` drafts at once."""
        self._runner = runner
        self._inputs = runner.last_tokens.new_empty((most, WORDS + 1))  # params, then the token
        params = np.zeros(1, SAMPLE_PARAMS)
        params["mask"] = NO_MASK
        self._upload(np.zeros(1, np.int32), params, most)
        for size in capture_sizes(most):  # which compiles
            self._guess(size)
        self._graphs = Graphs(self._guess, most, Switch(), show_progress=False)

    def __call__(self, tokens: Ints, params: SampleParams) -> None:
        size = self._graphs.size_for(len(tokens))
        assert size is not None
        self._upload(tokens, params, size)
        self._graphs.replay(size)

    def _upload(self, tokens: Ints, params: SampleParams, size: int) -> None:
        """The last sample is repeated to fill the graph, and so writes its own token again."""
        inputs = np.empty((size, WORDS + 1), np.int32)
        inputs[: len(tokens), :-1] = params.view(np.int32).reshape(-1, WORDS)
        inputs[: len(tokens), -1] = tokens
        inputs[len(tokens) :] = inputs[len(tokens) - 1]
        upload_into(self._inputs[:size], inputs)

    def _guess(self, size: int) -> None:
        runner, inputs = self._runner, self._inputs[:size]
        logits = runner.model.logits(runner.hidden.index_select(0, inputs[:, -1]))
        sample_words(logits, inputs[:, :-1].contiguous(), None, runner.last_tokens)
