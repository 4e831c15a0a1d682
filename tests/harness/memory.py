"""How much memory CPU tensors take while some work runs."""

from itertools import accumulate

from torch.autograd.profiler import profile


def peak_bytes(work):
    with profile(profile_memory=True) as recorded:
        work()
    changes = sorted((each.start_ns(), each.nbytes()) for each in recorded.kineto_results.events())
    return max(accumulate(nbytes for _, nbytes in changes))
