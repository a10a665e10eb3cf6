"""The manual, the examples, the sample configuration and the help, against the product that they describe."""

import re
import shlex
import tomllib

import pytest
import typer
from typer.testing import CliRunner

from orchestrator.cli import build_app
from orchestrator.spec.load import parse_document, read_document
from orchestrator.spec.model import Spec
from orchestrator.spec.policy import Config
from orchestrator.validation import validate
from tests.conftest import REPOSITORY
from tests.support.manual import PAGES, blocks
from tests.support.released.interface import spec_keys
from tests.support.simulated import plan_of, runs_of


def code_spans(text):
    return re.findall(r"`([^`]+)`", re.sub(r"^```.*?^```", "", text, flags=re.S | re.M))


def keys_named(text):
    """Whole words in code spans. One inside quotes is a value, not a key."""
    return {word for span in code_spans(text) for word in re.findall(r"\w+", re.sub(r"\".*?\"|'.*?'", "", span))}


def keys_by_section(page):
    """What is named under each heading such as "## [goal] and [search]"; under "" what comes before the first."""
    introduction, *sections = re.split(r"^## ", page, flags=re.M)
    named = {"": keys_named(introduction)}
    for section in sections:
        for name in re.findall(r"\[(\w+)", section.partition("\n")[0]):
            named[name] = keys_named(section)
    return named


def keys_of(model):
    """Each key as its path, in which NAME stands for one that the user chooses."""
    paths = (key.split(".")[1:] for key in spec_keys(model.model_json_schema()))
    return [path for path in paths if path and path[-1] != "NAME"]


def leads_somewhere(page, path, anchor):
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def commands():
    root = typer.main.get_command(build_app())
    found = {name: command for name, command in root.commands.items() if not command.hidden}
    return found | {f"db {name}": command for name, command in root.commands["db"].commands.items()}


def sample_configuration():
    """With every key that it comments out."""
    return re.sub(r"^# (\w+ = |\[)", r"\1", (REPOSITORY / "deploy/config.toml").read_text(), flags=re.M)


def test_a_key_counts_only_as_code_in_its_own_section():
    page = '`top`\n## [a] and [b.NAME]\nprose `{ one, two_s }` `x = "quoted"`\n```\n`fenced`\n```\n## [c]\n`other`'
    in_a = {"one", "two_s", "x"}
    assert keys_by_section(page) == {"": {"top"}, "a": in_a, "b": in_a, "c": {"other"}}


def test_every_spec_key_is_described_in_its_own_section():
    named = keys_by_section((REPOSITORY / "docs/spec.md").read_text())

    def described(path):
        if path[0] not in named:
            return path[-1] in named[""]
        return len(path) == 1 or path[-1] in named[path[0]]

    assert [".".join(path) for path in keys_of(Spec) if not described(path)] == []


def test_every_command_has_a_row_in_the_manual():
    first_cells = re.findall(r"^\| (.*?) \|", (REPOSITORY / "docs/commands.md").read_text(), re.M)
    listed = {span.split()[0] for cell in first_cells for span in code_spans(cell)}
    assert [name for name in commands() if name.split()[0] not in listed] == []


def test_every_configuration_key_is_in_the_sample_under_its_own_table():
    def shown(table, path):
        if not path:
            return True
        if path[0] == "NAME":
            return any(shown(inner, path[1:]) for inner in table.values())
        return path[0] in table and shown(table[path[0]], path[1:])

    sample = tomllib.loads(sample_configuration())
    assert [".".join(path) for path in keys_of(Config) if not shown(sample, path)] == []


def test_every_line_of_the_sample_configuration_is_valid():
    assert validate(Config, parse_document(sample_configuration(), "config")).policy.return_lock_mhz == [345, 1410]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_s_specs_plan_and_its_links_lead_somewhere(page):
    assert all(plan_of("h100", **parse_document(block, page.name)).runs for block in blocks(page, "toml"))
    links = re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(page, *link)] == []


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("path", sorted((REPOSITORY / "examples").glob("*.toml")), ids=lambda path: path.stem)
def test_every_example_runs_on_the_simulator(path):
    card = path.stem[-4:] if path.stem.endswith("100") else "h100"
    plan = plan_of(card, **read_document(path) | {"repeats": 1})
    runs = runs_of(plan)
    assert all(run.usable for run in runs) and (plan.adaptive or len(runs) == plan.runs)


def test_every_command_s_help_has_examples_whose_options_exist():
    for name, command in commands().items():
        if name == "db":
            continue
        examples = re.findall(rf"sweepctl {name}\b(.*?)(?: -- | && |$)", command.help, re.M)
        options = {option for parameter in command.params for option in parameter.opts}
        used = {word for example in examples for word in shlex.split(example) if re.fullmatch("-[a-z-]+", word)}
        assert examples and used <= options, name


def test_the_help_lists_every_command_once_under_a_task():
    text = CliRunner().invoke(build_app(), ["--help"]).output
    listed = re.findall(r"^  ([a-z]+)  ", text[text.index("Save energy:") :], re.M)
    assert sorted(listed) == sorted(name for name in commands() if " " not in name)
