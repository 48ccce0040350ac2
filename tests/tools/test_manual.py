"""The generated pages agree with the declarations, and the manual's links lead somewhere."""

import ast
import importlib.util
import re

import pytest
from packaging.version import Version

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime.engines import within
from tools import connectors, cures, manual, support
from tools.environments import ROOT
from tools.package import TREES

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])
NOT_OUR_FILES = {"kv_patches/verify/area/what_it_fixes.py"}
each_patch = pytest.mark.parametrize("patch", CATALOGUE.patches, ids=lambda patch: patch.name)


def test_the_generated_pages_are_current():
    stale = [page.name for page, text in manual.pages().items() if page.read_text(encoding="utf-8") != text]
    assert not stale, "run `make docs`"


@each_patch
def test_the_support_table_agrees_with_the_declaration(patch):
    cells = support.read()
    row = {release: cells.get((patch.name, release), support.NOT_RUN) for release in patch.engine.releases}
    assert support.NOT_RUN not in row.values(), "run `make matrix`"
    assert {release for release, cell in row.items() if cell == support.FIXED} == set(patch.tested)
    for release, cell in row.items():
        if cell != support.NOT_NEEDED and not patch.unsupported:
            assert within(Version(release), patch.offered) == (cell == support.FIXED), release


@each_patch
def test_a_patch_has_a_reproduction_and_links_only_upstream(patch):
    assert re.fullmatch(r"[a-z]+\.[a-z0-9-]+", patch.name)
    assert importlib.util.find_spec(f"kv_patches.verify.{patch.name.replace('-', '_')}")
    assert all(link.startswith("https://github.com/") for link in patch.upstream)
    assert all(re.search(r"/pull/\d+$", link) for link in cures.of(patch))


def test_every_patch_says_where_it_departs_from_stock():
    page = (ROOT / "docs/departures.md").read_text(encoding="utf-8")
    named = set(re.findall(r"`((?:scheduler|worker|dcp|omni)\.[a-z0-9-]+)`", page))
    assert named == {patch.name for patch in CATALOGUE.patches}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_within_the_project_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_to_a_section_lead_to_its_heading(page):
    def anchors(target):
        headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
        texts = (re.sub(r"\]\(.*?\)", "", heading).lower() for heading in headings)
        return {re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in texts}

    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if link[1] not in anchors(page.parent / (link[0] or page.name))] == []


def test_the_connector_table_has_each_connector_that_is_run_and_each_patch_that_names_one():
    rows = connectors.read()
    assert (connectors.REAL | connectors.SCRIPTED).keys() <= rows.keys()
    listed = {name for row in rows for name in connectors.patches_of(*row)}
    assert listed == {patch.name for patch in CATALOGUE.patches if patch.connectors}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_names_only_python_files_that_exist(page):
    files = [f"/{file.relative_to(ROOT)}" for file in ROOT.glob("[!.]*/**/*.py")] + ["/noxfile.py"]
    named = set(re.findall(r"`([\w/]+\.py)`", page.read_text(encoding="utf-8"))) - NOT_OUR_FILES
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_architecture_names_only_functions_that_exist():
    owners = [(module.rpartition(".")[2], tree) for module, tree in TREES.items()]
    classes = [node for _, tree in owners for node in tree.body if isinstance(node, ast.ClassDef)]
    defined = {
        f"{name}.{node.name if hasattr(node, 'name') else ast.unparse(node).partition(' ')[0]}"
        for name, owner in (*owners, *((each.name, each) for each in classes))
        for node in owner.body
    }
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").partition("## Glossary")[0]
    named = {name for name in re.findall(r"`(\w+\.\w+)`", page) if not name.endswith(".py")}
    assert len(named) > 40
    assert named - defined == set()
