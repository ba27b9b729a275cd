"""Every snippet of the README and of docs/ runs, or is checked as far as this machine allows.

A page's `sh` and `python` blocks run in order in one scratch directory, and its `python` blocks
form one script. An `ipython` block is a cell for the kernel that the page has installed. Words
after the language change that:

    file=NAME    the block is saved under that name, and not run
    needs=WHAT   it needs hardware, a cluster, a network or minutes, so it is only checked

Output and synopses go in `text` blocks.
"""

import ast
import json
import os
import pkgutil
import re
import shlex
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

from ebbtide._commands.cli import app
from support import ROOT, run, run_stock

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

LANGUAGES = {"sh", "python", "ipython"}
LANGUAGES |= {"text", "json", "toml", "yaml", "dockerfile", "ini", "c", "mermaid"}
CLI = typer.main.get_command(app)
# For pages that speak of a train.py without showing one.
TRAIN_PY = """
import numpy as np

layers = [np.full(1 << 20, layer, np.float32) for layer in range(8)]
print(sum(float(layer.mean()) for layer in layers))
"""


@dataclass(frozen=True)
class Snippet:
    line: int
    language: str
    options: dict[str, str]
    text: str


def tokens_of(page):
    return MarkdownIt("js-default").parse(page.read_text())


def snippets_of(page):
    for token in tokens_of(page):
        if token.type in ("fence", "code_block"):
            language, *words = token.info.split() or [""]
            options = dict(word.partition("=")[::2] for word in words)
            yield Snippet(token.map[0] + 1, language, options, token.content)


def commands_in(text):
    """The words of each simple command, from a shell's syntax or a list in brackets."""
    for line in text.replace("\\\n", " ").splitlines():
        if re.search(r"\b(ebbtide|make)\b", line):
            line = re.sub(r"""[\[,]\s*(?=["'])|(?<=["'])]""", " ", line)
            lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            words = []
            for word in [*lexer, ";"]:
                if set(word) <= set(lexer.punctuation_chars) and word:
                    yield words
                    words = []
                else:
                    words.append(word)


def check_commands(text):
    targets = re.findall(r"^([\w-]+)%?:", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for words in commands_in(text):
        if words[:1] == ["make"]:
            for target in (word for word in words[1:] if "=" not in word and word[0] != "-"):
                assert target in targets or target.rpartition("-")[0] + "-" in targets, target
        for at, word in enumerate(words[:-1]):
            if word == "ebbtide" and (at == 0 or words[at + 1] in CLI.commands):
                check_options(words[at + 1 :])


def check_options(words):
    command = CLI
    while hasattr(command, "commands") and not words[0].startswith("-"):
        command, words = command.commands[words[0]], words[1:]
    if not {"--help", "--version"} & set(words):
        words = ["1" if word == "$!" else word for word in words]
        command.make_context("ebbtide", words)


def check_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        for name in names:
            if re.fullmatch(r"ebbtide(\.\w+)+", name):
                pkgutil.resolve_name(name)


def check(snippet):
    assert snippet.language in LANGUAGES
    assert snippet.options.keys() <= {"file", "needs"}
    if snippet.language == "python":
        check_names(snippet.text)
    elif snippet.language == "json":
        json.loads(snippet.text)
    elif snippet.language == "toml":
        tomllib.loads(snippet.text)
    elif snippet.language in ("sh", "yaml", "dockerfile", "ini"):
        if snippet.language == "sh":
            run(["bash", "-n"], stdin=snippet.text).succeeded()
        check_commands(snippet.text)


@each_page
def test_snippets_are_well_formed(page):
    for snippet in snippets_of(page):
        try:
            check(snippet)
        except Exception as error:
            error.add_note(f"in the snippet at {page.name}:{snippet.line}")
            raise


@pytest.mark.parametrize(
    ("language", "text", "cause"),
    [
        ("sh", "srun ebbtide run --bugdet 1G \\\n  train.py", "--bugdet"),
        ("sh", "ebbtide kernel instal", "instal"),
        ("sh", "make tset", "tset"),
        ("sh", "if true; then", "syntax error"),
        ("dockerfile", 'ENTRYPOINT ["ebbtide", "run", "--spil-dir", "/scratch"]', "--spil-dir"),
        ("python", "import ebbtide\nebbtide.Devise()", "Devise"),
    ],
)
def test_the_checks_catch_a_slip(language, text, cause):
    with pytest.raises(Exception, match=cause):
        check(Snippet(1, language, {}, text))


@each_page
def test_snippets_run(page, tmp_path):
    for folder in ("examples", "benchmarks"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "train.py").write_text(TRAIN_PY)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/.venv").symlink_to(sys.prefix)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    own_directories = dict.fromkeys(["JUPYTER_DATA_DIR", "IPYTHONDIR"], str(tmp_path))
    options = {"cwd": tmp_path, "env": {"PATH": path, **own_directories}}

    runnable = [snippet for snippet in snippets_of(page) if "needs" not in snippet.options]
    script = [each for each in runnable if each.language == "python" and not each.options]
    for snippet in runnable:
        if "file" in snippet.options:
            (tmp_path / snippet.options["file"]).write_text(snippet.text)
        elif snippet.language == "sh":
            run(["bash", "-exo", "pipefail", "-c", snippet.text], **options).succeeded()
        elif snippet.language == "ipython":
            run(["jupyter", "run", "--kernel=ebbtide"], stdin=snippet.text, **options).succeeded()
        elif script and snippet is script[-1]:
            (tmp_path / "snippets.py").write_text(on_their_own_lines(script))
            run_stock("snippets.py", **options).succeeded()


def on_their_own_lines(snippets):
    """Keeps each snippet on its lines of the page, so that tracebacks point into the page."""
    source = ""
    for snippet in snippets:
        source += "\n" * (snippet.line - source.count("\n")) + snippet.text
    return source


def anchors_of(page):
    tokens = tokens_of(page)
    titles = (tokens[at + 1].content for at, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    for token in (child for block in tokens_of(page) for child in block.children or []):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), link
            assert not anchor or anchor in anchors_of(target), link
