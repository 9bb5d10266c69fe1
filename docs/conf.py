"""The site's settings for Sphinx. `scripts/docs` builds it.

The pages are plain Markdown, so that they read as well in the repository. What only a site needs is added here.
"""

from __future__ import annotations

import builtins
import re
import sys
from pathlib import Path

from docutils import nodes
from markdown_it import MarkdownIt
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.domains.python import PyObject, PythonDomain
from sphinx.pycode import ModuleAnalyzer

DOCS = Path(__file__).resolve().parent
SURFACE = DOCS.parent / "tests/surface/surface.txt"
WRITTEN = {
    r"<factory>": "...",
    r"<class '(\w+)'>": r"\1",
    r"dataclasses\.InitVar\[(.*?\])\]": r"~\1",
    r"~typing\.Annotated\[str, [^(]*_PydanticGeneralMetadata\(.*?'\)\]": "str",
    r"[\w.~]*Annotated\[([^,]*), [\w.~]*FieldInfo\(.*?\)\]": r"\1",
    r"(\*args|\*\*kwargs): ~typing\.~P": r"\1",
}

project = html_title = "agentserve"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx_copybutton"]
myst_heading_anchors = 4
highlight_language = "none"
suppress_warnings = ["misc.highlighting_failure"]  # a quote that spans lines in a transcript is shown plain
smartquotes = False  # it would turn the -- of a flag into a dash

html_theme = "furo"
html_show_copyright = html_copy_source = False
copybutton_exclude = ".linenos, .gp, .go"  # prompts and output

add_module_names = False
autodoc_member_order = "alphabetical"
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"


def navigation(contents: str) -> str:
    """The sidebar has the headings and the lists of the table of contents."""
    trees, part = [], ""
    for level, heading, body in re.findall(r"^(##+) (.*)\n((?:(?!##).*\n)*)", contents, re.MULTILINE):
        part = heading if level == "##" else part
        caption = part if level == "##" else f"{part}: {heading}"
        if links := re.findall(r"^- \[(.*?)\]\((.*?)\)", body, re.MULTILINE):
            entries = "\n".join(f"{title} <{page}>" for title, page in links)
            trees.append(f"\n```{{toctree}}\n:hidden:\n:caption: '{caption}'\n\n{entries}\n```\n")
    return "".join(trees)


def api_reference() -> str:
    """It has the names and members that are recorded as public, and no others."""
    surface = SURFACE.read_text()
    sections: dict[str, list[str]] = {}
    for prefix, name, kind in re.findall(r"^python ((?:[a-z]+\.)?)(\w+) = (.*)", surface, re.MULTILINE):
        module = f"agentserve.{prefix}".rstrip(".")
        if kind == "class":
            members = re.findall(rf"^python {prefix}{name} > ([a-z]\w*) = ", surface, re.MULTILINE)
            made_by_users = re.search(rf"^python {prefix}{name} > (\w+=|\*)", surface, re.MULTILINE)
            text = f".. autoclass:: {module}.{name}{'' if made_by_users else '()'}"
            text += f"\n   :members: {', '.join(members)}\n   :undoc-members:" * bool(members)
        else:
            text = f".. auto{'data' if kind == 'type alias' else 'function'}:: {module}.{name}"
        sections.setdefault(module, []).append(text)
    return "".join(
        f"\n## {module}\n\n```{{eval-rst}}\n" + "\n\n".join(texts) + "\n```\n"
        for module, texts in sorted(sections.items())
    )


def complete_page(app: Sphinx, name: str, source: list[str]) -> None:
    def link(found: re.Match[str]) -> str:
        """The site has a copy of each of the repository's files that a page links to, but for these."""
        target = ((DOCS / name).parent / found[2]).resolve()
        left_out = target.is_dir() or (target.suffix == ".md" and target.exists())
        return found[1] if left_out and not target.is_relative_to(DOCS) else found[0]

    source[0] = re.sub(r"\[([^][]*)\]\((\.\./[^)#]*)[^)]*\)", link, source[0])
    if name == "index":
        source[0] += navigation(source[0])
    elif name == "api":
        source[0] += api_reference()


def alias_docstring(name: str) -> list[str]:
    """It is in the source of the module that defines the alias, where autodoc does not look."""
    ours = [
        home
        for home, module in sys.modules.items()
        if home.startswith("agentserve.") and name in vars(module)
    ]
    return [
        line for home in ours for line in ModuleAnalyzer.for_module(home).find_attr_docs().get(("", name), [])
    ]


class AsWritten(PyObject):
    """Sphinx has signatures as Python prints them. One that is not valid Python would be shown unformatted."""

    def get_signatures(self) -> list[str]:
        signatures = super().get_signatures()
        for printed, written in WRITTEN.items():
            signatures = [re.sub(printed, written, signature) for signature in signatures]
        return signatures


def docstring_as_markdown(app: Sphinx, kind: str, name: str, _: object, __: object, lines: list[str]) -> None:
    if kind == "data":
        lines[:] = alias_docstring(name.rpartition(".")[2])
    if html := MarkdownIt(options_update={"html": False}).render("\n".join(lines)):
        lines[:] = [".. raw:: html", "", *(f"   {line}" for line in html.splitlines()), ""]


def leave_builtins_unlinked(app: Sphinx, document: nodes.document) -> None:
    """Or the `type` in an annotation would lead to some class's attribute of that name."""
    for reference in document.findall(pending_xref):
        if hasattr(builtins, reference["reftarget"]):
            reference.attributes.pop("refspecific", None)


def setup(app: Sphinx) -> None:
    app.connect("source-read", complete_page)
    app.connect("autodoc-process-docstring", docstring_as_markdown)
    app.connect("doctree-read", leave_builtins_unlinked)
    for kind in ("class", "method", "function"):
        directive = type(kind, (AsWritten, PythonDomain.directives[kind]), {})
        app.add_directive_to_domain("py", kind, directive, override=True)
