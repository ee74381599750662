"""Adds the notebooks and the changelog, which live outside this folder, to the site.

The manual links to those files where they are in the repository, so that it also reads well there.
"""

import pathlib
import re

import nbconvert
from mkdocs.structure.files import File

ROOT = pathlib.Path(__file__).parents[1]


def on_files(files, config):
    contents = {"changelog.md": (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")}
    for notebook in sorted(ROOT.glob("notebooks/*.ipynb")):
        # The stored outputs are shown as they are. `make check-notebooks` is what runs the cells.
        text, resources = nbconvert.MarkdownExporter().from_filename(
            notebook, {"unique_key": notebook.stem}
        )
        contents[f"notebooks/{notebook.stem}.md"] = text.replace("](../docs/", "](../")
        contents |= {f"notebooks/{name}": image for name, image in resources["outputs"].items()}
    for path, content in contents.items():
        files.append(File.generated(config, path, content=content))
    return files


def on_page_markdown(markdown, **_):
    """Points links to the notebooks and the changelog at their pages."""
    markdown = re.sub(r"\]\(\.\./(notebooks/\w+)\.ipynb", r"](\1.md", markdown)
    return markdown.replace("](../CHANGELOG.md", "](changelog.md")
