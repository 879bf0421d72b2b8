"""The manual names all that is public, and nothing that does not exist."""

import argparse
import dataclasses
import importlib.util
import inspect
import re
import shlex

import pytest
from manual.pages import PAGES, ROOT

import paceline
from paceline import experimental
from paceline.cli import build_parser, main
from paceline.codecs import CODECS, as_codec
from paceline.coordinator import spec
from paceline.launcher.engines import variables
from paceline.parallel.splits import SPLITS, as_split
from paceline.strategies import STRATEGIES, as_strategy

PARSER = build_parser()
(COMMANDS,) = [a.choices for a in PARSER._actions if isinstance(a, argparse._SubParsersAction)]
KINDS = {**STRATEGIES, **CODECS, **SPLITS}
CODE = " ".join(text for page in PAGES.values() for text in [*page.spans, *page.blocks("python")])
SPECS = {
    "strategy": as_strategy,
    "strategies": as_strategy,
    "compress": as_codec,
    "codecs": as_codec,
    "parallel": as_split,
}
each_page = pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)


def flags_in(text):
    return set(re.findall(r"(?<![\w-])(--[a-z][a-z-]*|-[a-z](?![\w-]))", text))


def flags_of(command):
    return [a.option_strings for a in COMMANDS[command]._actions if a.option_strings][1:]  # not -h


def first_cells(section):
    return " ".join(re.findall(r"^\| (`.*?) \|", section, re.M))


@each_page
def test_links_resolve(page):
    for link in page.links:
        file, _, anchor = link.partition("#")
        path = (page.path.parent / file).resolve() if file else page.path
        assert path.exists(), link
        assert not anchor or anchor in PAGES[str(path.relative_to(ROOT.resolve()))].anchors, link


@each_page
def test_files_of_the_project_exist(page):
    for span in page.spans:
        for path in re.findall(r"(?<![\w/.-])(?:tests/[\w/.-]+|\w+/[\w/]+\.py)", span):
            assert (ROOT / path).exists() or (ROOT / "src/paceline" / path).exists(), path


def test_the_code_points_only_to_pages_that_exist():
    files = [ROOT / "pyproject.toml", ROOT / "Makefile"]
    for folder in ("src", "tests", "examples", "benchmarks"):
        files += (ROOT / folder).rglob("*.py")
    for file in files:
        for name, anchor in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", file.read_text()):
            assert name in PAGES and anchor in {"", *PAGES[name].anchors}, (file, name, anchor)


def test_the_manual_has_at_most_25000_words():
    """As `wc -w` counts them, so code and the rules of tables count too."""
    pages = [page for name, page in PAGES.items() if name != "CHANGELOG.md"]
    assert sum(len(page.text.split()) for page in pages) <= 25_000


def test_the_readme_leads_to_every_page():
    linked = {link.partition("#")[0] for link in PAGES["README.md"].links}
    assert set(PAGES) - linked == {"README.md"}


@each_page
def test_commands_are_accepted(page):
    """They are only parsed."""
    for words in page.commands + [shlex.split(s) for s in page.spans if s.startswith("paceline ")]:
        if words[0] == "python":
            if words[1] == "-m":
                assert importlib.util.find_spec(words[2]), words
        elif words[1].startswith("-"):
            assert words[1] in ("--help", "--version")
        elif words in page.commands or any(word.endswith(".py") for word in words):
            assert words[1] in COMMANDS, words
            options = vars(PARSER.parse_args(words[1:]))
            for name, parse in SPECS.items():
                given = options.get(name) or []
                for text in [given] if isinstance(given, str) else given:
                    parse(text)
        else:  # a part of a command line, or one with placeholders
            assert words[1] in COMMANDS, words
            own = " ".join(words).partition(" -m ")[0]
            assert flags_in(own) <= {"--help"}.union(*flags_of(words[1])), words


@each_page
def test_specs_parse(page):
    for span in page.spans:
        for name, options in re.findall(r"(?<![\w.-])([\w-]+):(\w+=[^\s\"')]*)", span):
            if name in KINDS and re.search(r"=([A-Z]+|\.\.\.)?(,|$)", options):  # a placeholder
                fields = {field.name for field in dataclasses.fields(KINDS[name])}
                assert set(re.findall(r"(\w+)=", options)) <= fields, span
            elif name != "name":
                spec.parse(f"{name}:{options}", KINDS, "spec")


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_are_documented(command):
    """A section may say that its command takes another's flags."""
    section = PAGES["docs/commands.md"].section(f"`paceline {command}")
    assert flags_in(section) <= set().union(*flags_of(command))
    if other := re.search(r"flags\s+of\s+`(\w+)`", section):
        section += PAGES["docs/commands.md"].section(f"`paceline {other[1]}")
    mentioned = flags_in(section) | {"-m"}  # which the top of the page has
    assert [names for names in flags_of(command) if not mentioned & set(names)] == []


def test_no_other_command_is_documented():
    headings = re.findall(r"^## `paceline (\w+)", PAGES["docs/commands.md"].text, re.M)
    assert set(headings) == set(COMMANDS)


def test_variables_are_documented():
    def named(*texts):
        return set(re.findall(r"\bPACELINE_[A-Z_]*[A-Z]", " ".join(texts)))

    read = named(*(path.read_text() for path in ROOT.glob("src/**/*.py")))
    read |= set(map(variables.variable_for, variables.FLAGS))
    listed = first_cells(PAGES["docs/commands.md"].section("Environment"))
    assert named(listed, PAGES["docs/launchers.md"].text) == read
    for_tests = named(*(path.read_text() for path in ROOT.glob("tests/fuzz/*.py")))
    assert named(*(page.text for page in PAGES.values())) <= read | for_tests


@pytest.mark.parametrize("module", [paceline, experimental], ids=lambda module: module.__name__)
def test_names_are_documented(module):
    assert set(module.__all__) - set(re.findall(r"\w+", CODE)) == set()
    prefix = module.__name__.rpartition(".")[2]
    used = set(re.findall(rf"(?<![\w./~-]){prefix}\.(\w+)", CODE))
    assert used - {"__all__", "experimental", "recipes"} <= set(module.__all__)
    assert all(hasattr(module, name) for name in module.__all__)


def test_every_settings_object_is_public_and_its_options_are_documented(capsys):
    assert main(["strategies"]) == 0  # to which the manual points
    words = {*re.findall(r"[\w-]+", CODE), *re.findall(r"(\w+)=", capsys.readouterr().out)}
    for name, kind in KINDS.items():
        assert getattr(paceline, kind.__name__) is kind
        assert {name, *(field.name for field in dataclasses.fields(kind))} - words == set()


def test_arguments_and_members_are_documented():
    page = PAGES["docs/api.md"]
    arguments = re.findall(r"`(\w+)", first_cells(page.section("`paceline.join")))
    assert set(arguments) == set(inspect.signature(paceline.join).parameters)

    cells = first_cells(page.section("`Run`"))
    members = {name for name in dir(paceline.Run) if not name.startswith("_")}
    assert set(re.findall(r"(?:^| )`(\w+)", cells)) == members
    for method in (paceline.Run.batches, paceline.Run.backward):
        keywords = set(inspect.getfullargspec(method).kwonlyargs)
        calls = " ".join(re.findall(rf"`{method.__name__}\(.*?\)`", cells))
        assert set(re.findall(r"(\w+)=", calls)) == keywords

    keywords = set(inspect.signature(paceline.launch).parameters) - {"function"}
    flags = {f"--{keyword.replace('_', '-')}" for keyword in keywords}
    assert flags <= set().union(*flags_of("run"))
