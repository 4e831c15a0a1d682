"""A pytest plugin that makes Triton's interpreter quicker, and changes no result.

The interpreter patches all of `triton.language` at each call of a device function. Once in a
launch is enough for each module. It also tests every integer operation for overflow, and drops the
result unless it is debugging. And it works out each result's type and shape anew, though a kernel
has only a few.
"""

import dataclasses

from triton.language import core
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
    remember_types()


def remember_types():
    numpy_type, numpy_types = interpreter._get_np_dtype, {}
    make_tensor, tensors = core.tensor.__init__, {}
    make_block, blocks = core.block_type.__init__, {}

    def known_numpy_type(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    def known_block(self, element, shape):
        # With their types, since Triton refuses a size of 4.0.
        sizes = [size.value if isinstance(size, core.constexpr) else size for size in shape]
        key = element.name, *sizes, *map(type, sizes)
        if key not in blocks:
            make_block(self, element, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key], element_ty=element)

    def known_tensor(self, handle, kind):
        if kind.name not in tensors:
            make_tensor(self, handle, kind)
            tensors[kind.name] = self.shape, self.numel
        self.handle, self.type, self.dtype = handle, kind, kind.scalar
        self.shape, self.numel = tensors[kind.name]

    interpreter._get_np_dtype = known_numpy_type
    core.block_type.__init__, core.tensor.__init__ = known_block, known_tensor
