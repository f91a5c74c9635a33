site_name: Sidelight
site_dir: out/site
use_directory_urls: false  # so that the pages also open from the file system
exclude_docs: hooks.py

theme:
  name: readthedocs  # it bundles its fonts
  highlightjs: false  # it would be fetched from a third party on each visit; Pygments highlights at build time

nav:
  - Overview: index.md
  - Guides:
      - datasets.md
      - training.md
      - convert.md
      - export.md
      - explaining.md
      - eeac.md
      - cam.md
      - runs.md
      - repair.md
      - trust.md
      - server.md
      - deployment.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - formats.md
      - glossary.md
  - Measurements:
      - benchmarks.md
      - evidence.md
  - Contributing:
      - development.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      toc_depth: 3

hooks: [docs/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
