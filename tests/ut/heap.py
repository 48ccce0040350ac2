"""Shows what an object still holds on to."""

import gc
import types


def strings_reachable_from(*roots, skip=()):
    seen, strings, pending = set(), set(), list(roots)
    while pending:
        each = pending.pop()
        if id(each) in seen or isinstance(each, (type, types.ModuleType, *skip)):
            continue
        seen.add(id(each))
        if isinstance(each, types.FunctionType):  # Its closure, but not its module's globals.
            pending += each.__closure__ or ()
            continue
        if isinstance(each, str):
            strings.add(each)
        # The collector does not visit the keys of a dict that has only strings for keys.
        pending += [*gc.get_referents(each), *(each if type(each) is dict else ())]
    return strings
