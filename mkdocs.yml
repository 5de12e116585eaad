# `make docs` builds this site into build/site. tools/site_pages.py adds the pages that are not in docs/.
site_name: fusedopt
site_dir: build/site
use_directory_urls: false
strict: true
hooks: [tools/site_pages.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options:
              # A class also explains the keywords that it passes on, and types are in the signature.
              warn_unknown_params: false
              warn_missing_types: false

nav:
  - Home: index.md
  - Installation: installation.md
  - Tasks:
      - bitsandbytes.md
      - switching.md
      - storage.md
      - larger-models.md
      - trainer.md
      - checkpoints.md
      - distributed.md
      - mixed-precision.md
      - diverging-runs.md
      - muon.md
      - recipes.md
      - writing-a-rule.md
  - Reference:
      - optimizers.md
      - kernel-cache.md
      - 8-bit-state.md
      - migration.md
      - megatron.md
      - checkpoint-format.md
      - failures.md
      - numerics.md
      - performance.md
      - performance-cpu.md
  - API:
      - api/shared.md
      - api/optimizers.md
      - api/functions.md
      - api/compat.md
      - api/lang.md
  - The project:
      - architecture.md
      - contributing.md
      - simulated-gpu.md
      - checking-a-gpu.md
