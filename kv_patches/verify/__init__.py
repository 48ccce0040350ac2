"""The reproductions that `kv-patches verify` runs.

The patch `area.what-it-fixes` has the module `kv_patches.verify.area.what_it_fixes`. Its
`reproduce()` runs the real engine classes, in a process of its own, once with patches off and once
with them on. It returns what went right, in an operator's words, or raises `Fault`.
"""


class Fault(Exception):
    """The fault showed. The message says what an operator would have seen."""


class NotApplicable(Exception):
    """This build lacks the feature that has the fault, so there is nothing to run."""
