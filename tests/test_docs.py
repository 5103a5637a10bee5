"""The manual says what the product does."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.scrape import metric
from tests.support.server import Server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ADD_THE_ROW = """
from edge.cli.entry import main
from edge.server import listeners

def route_table(context, usual=listeners.route_table):
    rows = usual(context)
    rows.append(row)
    return rows

listeners.route_table = route_table
main()
"""


@pytest.fixture(scope="module")
def server():
    """What `make serve` runs once it has installed."""
    recipe = subprocess.run(["make", "--dry-run", "serve"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    program, command = shlex.split(next(line for line in recipe.splitlines() if "edge serve" in line))[:2]
    assert command == "serve"
    with Server(command=[ROOT / program]) as server:
        yield server


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


@pytest.mark.parametrize("page", ["README.md", "docs/http.md", "docs/ensembles.md", "docs/sequences.md"])
def test_the_commands_print_what_the_page_shows(server, page):
    examples = re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n(.*)", "".join(blocks(page, "console")))
    assert examples
    for command, shown in examples:
        command = command.replace("localhost:8000", server.address)
        assert subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stdout.strip() == shown


def test_the_python_client_example_runs(server, capsys):
    (example,) = blocks("docs/http.md", "python")
    exec(example.replace("localhost:8001", server.grpc_address), {})
    assert capsys.readouterr().out == "[2.5 3.  4.5]\n"


def test_the_example_of_a_new_dialect_is_served_and_documented(tmp_path):
    (example,) = blocks("docs/architecture.md", "python")
    launcher = tmp_path / "launcher.py"
    launcher.write_text(example + ADD_THE_ROW)
    with Server("--no-allow-grpc", command=[sys.executable, launcher]) as server:
        assert server.client.post("/csv/half_plus_two", content="1,2,5").text == "2.5,3.0,4.5"
        assert server.client.post("/csv/half_plus_two", content="one").status_code == 400
        assert "post" in server.client.get("/openapi.json").json()["paths"]["/csv/{model}"]
        assert metric(server, "nv_inference_request_success", model="half_plus_two") == 1


def test_the_configuration_page_is_what_make_docs_writes(capsys):
    runpy.run_path(str(ROOT / "docs/configuration_page.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs/configuration.md").read_text()


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_lead_somewhere(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!http|#)([^)#]+)", text)]
    paths = [ROOT / path for path in re.findall(r"`((?:edge|native|deploy|scripts|tests)/[\w./-]+\.\w+)`", text)]
    assert [str(path) for path in links + paths if not path.exists()] == []
