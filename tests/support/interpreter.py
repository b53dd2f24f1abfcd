"""Spares Triton's interpreter the work that cannot change a result."""

import dataclasses
import functools


def speed_up():
    import triton.language as tl  # late: Triton reads TRITON_INTERPRET on import
    from triton.runtime import interpreter

    # It patches triton.language again for every call of a helper.
    ordinary, seen = interpreter.InterpretedFunction.__call__, set()

    def call(self, *args, **kwargs):
        if self in seen:
            return self.rewrite()(*args, **kwargs)
        seen.add(self)
        return ordinary(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call

    # It repeats integer arithmetic in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It builds its table of dtypes for every lookup.
    lookup = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda t: lookup(tl.uint64 if t.scalar.is_ptr() else t.scalar)
