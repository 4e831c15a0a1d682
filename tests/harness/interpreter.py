"""A pytest plugin that makes Triton's interpreter quicker, and changes no result.

The interpreter patches all of `triton.language` at each call of a device function. Once in a
launch is enough for each module. It also tests every integer operation for overflow, and drops the
result unless it is debugging.
"""

import dataclasses

from triton.runtime import interpreter

RESERVED = {"options", "params", "specialization"}  # locals of the launcher that Triton generates


def pytest_configure():
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(self, *arguments, **options):
        assert not RESERVED.intersection(self.arg_names), "a GPU could not launch this kernel"
        patched.clear()
        return launch(self, *arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
