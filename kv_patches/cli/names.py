"""The names that `status` and `verify` take, which are those of KV_PATCHES."""

import argparse

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime.selection import Selection


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="connectors such as nixl, patches, areas, observe or backports (default: all)",
    )


def select(arguments: argparse.Namespace) -> Selection:
    return CATALOGUE.select(",".join(arguments.names))
