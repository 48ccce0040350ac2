"""NIXL's progress thread polls without a pause, which takes a core for each rank. Here it sleeps."""

import wrapt

LONGEST_SLEEP_US = 10_000


def _let_it_sleep(nixl):
    make = nixl._bindings.nixlAgent

    def make_agent(name, config):
        config.pthrDelay = LONGEST_SLEEP_US
        return make(name, config)

    nixl._bindings.nixlAgent = make_agent


def install():
    wrapt.register_post_import_hook(_let_it_sleep, "nixl")
