"""The running requests, one row each, in arrays so that a step needs no Python per request."""

import numpy as np

from trunkline.protocol.sampling import MAX_STOP_TOKEN_IDS
from trunkline.workers.scheduler.plan import Flags, Ints
from trunkline.workers.scheduler.request import NO_ROW, Request


class Rows:
    """A row's counts, all in tokens from the start of the prompt:

    confirmed  read by the host
    known      confirmed, plus those sampled by steps still in flight
    computed   whose K and V some planned step writes
    limit      the prompt and the longest answer

    `known` and `computed` leave out the drafts in flight, which are the row's `slack`.
    """

    def __init__(self, count: int, context_length: int) -> None:
        self.free = list(range(count - 1, -1, -1))
        self.requests: dict[int, Request] = {}  # by row, in order of admission
        self.epoch = np.zeros(count, np.int32)  # changes when a row is vacated
        self.confirmed = np.zeros(count, np.int32)
        self.known = np.zeros(count, np.int32)
        self.computed = np.zeros(count, np.int32)
        self.limit = np.zeros(count, np.int32)
        self.slack = np.zeros(count, np.int32)  # only while a step is being planned
        self.tokens = np.zeros((count, context_length), np.int32)
        self.stops = np.zeros((count, MAX_STOP_TOKEN_IDS), np.int32)
        self.most_stops = 0  # the columns of `stops` that any row has used

    def occupy(self, request: Request) -> int:
        row = request.row = self.free.pop()
        self.requests[row] = request
        job, length = request.job, len(request.tokens)
        self.tokens[row, :length] = request.tokens
        self.confirmed[row] = self.known[row] = length
        self.slack[row] = 0
        self.limit[row] = job.prompt_length + job.sampling.max_tokens
        stops = job.sampling.stop_token_ids
        self.stops[row] = -1
        if stops:
            self.stops[row, : len(stops)] = stops
            self.most_stops = max(self.most_stops, len(stops))
        return row

    def vacate(self, row: int) -> Request:
        request = self.requests.pop(row)
        request.row = NO_ROW
        self.epoch[row] += 1
        self.free.append(row)
        return request

    def stopped(self, rows: Ints, tokens: Ints) -> Flags:
        """Whether each token is a stop token of its row."""
        return np.asarray((self.stops[rows, : self.most_stops] == tokens[:, None]).any(axis=1))
