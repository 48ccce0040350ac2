"""`explain` knows every warning and error in the package's source, and those of version 0.1.0."""

import ast
import re

import pytest

from kv_patches.cli.explain import KNOWN
from kv_patches.cli.logs.diagnosis import Diagnosis
from kv_patches.cli.logs.search import KnownLine, Search
from tools.package import in_a_server

PREFIX = "kv-patches: "
LEVELS = re.compile(r"(warning|warn|error|exception|critical)(_once)?")
PLACEHOLDER = re.compile(r"%[-+.\d]*[a-z]")

BUILT_ELSEWHERE = {
    ("runtime.activation", "kv-patches: %s"): ["kv-patches: worker.x is incompatible: a seam has moved."],
    ("connectors.ascend_mooncake.puller", "kv-patches: %s"): [],  # The calls of `_warn_once` are checked.
    ("connectors.ascend_mooncake.questions", "kv-patches: x has not answered in x s"): [
        "kv-patches: tcp://10.0.0.4:30000 has not answered in 5 s"
    ],
    ("connectors.ascend_layerwise.grants", "%s, so its %d loads fail"): [
        "kv-patches: cannot ask '10.0.0.4': no route, so its 2 loads fail",
        "kv-patches: tcp://10.0.0.4:30000 has not answered in 5 s, so its 2 loads fail",
    ],
    ("connectors.mooncake.messages", "kv-patches: %s (request %r)"): [
        "kv-patches: refused a pull: it is for other tokens (request 'a')",
        "kv-patches: MooncakeConnector cannot transfer KV between these (request 'a')",
    ],
}
"""For a format whose arguments hold its words: the lines that it makes."""

FORMER_LINES = (
    "kv-patches: the load of request 'a' from 'p' has failed: it took over 60 s (kv_load_timeout)",
    "kv-patches: the load of request 'a' has failed, since engine 'e' has restarted or is cut off",
    "kv-patches: no prefill server has sent request 'a' in 480 s",
    "kv-patches: refused the pull of request 'a': it is for other tokens",
    "kv-patches: MooncakeConnector cannot transfer KV between these (requests ['a'])",
    "kv-patches: YuanrongBackend does not say when a load fails",
)


def words_of(node):
    """The text of a string or an f-string, or None if the code computes it."""
    if isinstance(node, ast.JoinedStr):
        parts = (each.value if isinstance(each, ast.Constant) else each for each in node.values)
        return "".join(
            part if isinstance(part, str) else "'x'" if part.conversion == ord("r") else "x" for part in parts
        )
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def formats_in(tree):
    """Each logged warning or error, and each exception that is raised with the package's prefix."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call) and node.exc.args:
            if (words := words_of(node.exc.args[0]) or "").startswith(PREFIX):
                yield node.lineno, words
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.args:
            words = words_of(node.args[0]) or ast.unparse(node.args[0])
            if LEVELS.fullmatch(node.func.attr) and ast.unparse(node.func.value).endswith("logger"):
                yield node.lineno, words
            elif node.func.attr == "_warn_once":
                yield node.lineno, PREFIX + words


def is_known(line):
    """A patch's message does not count: it would tell a patched server's operator to turn the patch on."""
    whole = line.encode()
    declared = (KnownLine.of(each, text) for each in DIAGNOSES for text in each.messages)
    search = Search({known.fault for known in declared if known.needles[0] in whole})
    search.feed(whole)
    return bool(search.findings())


DIAGNOSES = [each for each in KNOWN if isinstance(each, Diagnosis)]


def missing_from(trees):
    for module, tree in trees.items():
        place = module.removeprefix("kv_patches.")
        for number, words in formats_in(tree):
            sample = PLACEHOLDER.sub(lambda found: "'x'" if found[0] == "%r" else "x", words)
            prefix = f"WARNING 12-25 09:00:01 [{module.rpartition('.')[2]}.py:{number}] "
            if not all(is_known(prefix + line) for line in BUILT_ELSEWHERE.get((place, words), [sample])):
                message = PLACEHOLDER.sub("...", words)
                yield f"{module.replace('.', '/')}.py:{number}\n    messages=({message!r},)"


def test_explain_knows_every_warning_and_error_of_the_package():
    if missing := list(missing_from(in_a_server())):
        pytest.fail(
            "`kv-patches explain` does not know these lines. In kv_patches/cli/logs/own_lines.py, add each "
            "message, or its first fixed words, to an OwnLine that fits. Or add\n"
            '    OwnLine("what has happened", cause="why", advice="what to do", messages=(...))\n'
            "`...` stands for any text. Keep the old words of a changed line. If the arguments hold a line's "
            "words, give its real lines in this file's BUILT_ELSEWHERE. Then run `make docs`.\n\n"
            + "\n".join(missing),
            pytrace=False,
        )


@pytest.mark.parametrize(
    "code",
    [
        'logger.warning("kv-patches: a new thing befell %r", name)',
        'logger.exception("kv-patches: a new thing befell " "%r", name)',
        'raise ValueError(f"kv-patches: a new thing befell {name}")',
        'logger.error("kv-patches: %s", reason)',
        "logger.error(message)",
    ],
)
def test_a_new_line_is_caught_with_its_place(code):
    [missing] = missing_from({"kv_patches.scheduler.new": ast.parse(code)})
    assert missing.startswith("kv_patches/scheduler/new.py:1\n    messages=(")


@pytest.mark.parametrize("line", FORMER_LINES)
def test_a_line_of_the_first_version_is_still_known(line):
    assert is_known(line)
