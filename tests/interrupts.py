"""Ctrl-C at each moment of a call. Use it in a process of its own, which it may leave broken."""

import gc
import itertools
import sys


def interrupt_at(moment, call):
    """Raise KeyboardInterrupt at that moment of ``call()``. Return whether the call lasted so long.

    The moments are those at which Python runs signal handlers: when a function begins, and when one
    in C returns. Left out is the beginning of what ``call`` itself calls, such as an ``__exit__``,
    which no Python code can guard.
    """
    moments, here = itertools.count(), sys._getframe()

    def on_event(frame, event, _):
        is_inside = here not in (frame, frame.f_back)
        is_guarded = event == "c_return" or (event == "call" and frame.f_back.f_back is not here)
        if is_inside and is_guarded and next(moments) == moment:
            raise KeyboardInterrupt

    gc.disable()  # Or the moments would include other objects' finalizers.
    try:
        sys.setprofile(on_event)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(moments) > moment  # Python drops an exception of a finalizer.


def at_each_moment(scene):
    """Interrupt each moment in turn, and return how many there were.

    ``scene()`` is a generator that yields the call, and then checks what the call has left.
    """
    for moment in itertools.count():
        steps = scene()
        was_reached = interrupt_at(moment, next(steps))
        next(steps, None)
        if not was_reached:
            return moment
