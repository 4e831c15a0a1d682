"""xgrammar's native classes, without its Python package.

The package imports transformers and torch, which takes seconds and, in the helper, hundreds of
megabytes; and its wrappers hold the GIL for 2 us a row. The version is pinned, so the signatures in
its `tvm_ffi_binding/_ffi_api.py` hold.
"""

import importlib
import importlib.util
import sys
from typing import Any

BYTE_FALLBACK, BYTE_LEVEL = 1, 2  # kinds of vocabulary
_RULE_CACHE_BYTES = 96 * 2**20  # xgrammar's own, by which grammars share their rules' masks


def load_xgrammar() -> Any:
    spec = importlib.util.find_spec("xgrammar")
    if spec is None:
        raise ImportError("xgrammar is not installed")
    unimported = "xgrammar" not in sys.modules
    if unimported:  # a package whose `__init__` has not run, for just as long as this takes
        sys.modules["xgrammar"] = importlib.util.module_from_spec(spec)
    try:
        importlib.import_module("xgrammar.load_binding")
        return importlib.import_module("xgrammar.tvm_ffi_binding._ffi_api")
    finally:
        if unimported:
            del sys.modules["xgrammar"]


def new_compiler(native: Any, vocabulary: Any, threads: int) -> Any:
    return native.GrammarCompiler(vocabulary, threads, True, _RULE_CACHE_BYTES, False)


def new_matcher(native: Any, compiled: Any, stop_ids: tuple[int, ...]) -> Any:
    return native.GrammarMatcher(compiled, list(stop_ids) or None, False, -1, None)
