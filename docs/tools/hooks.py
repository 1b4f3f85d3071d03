"""Add README.md and CHANGELOG.md to the site, so that MkDocs shows them and checks their links."""

from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    root = Path(config.config_file_path).parent
    for name in ("README.md", "CHANGELOG.md"):
        text = (root / name).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=text))
