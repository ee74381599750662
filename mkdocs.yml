site_name: optx
site_description: Fast, composable optimizers for JAX that are right in low precision.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
nav:
  - Getting started:
      - Installing: index.md
      - First steps: guide.md
      - A whole training run: training.md
      - Moving from Optax or torch: migrating.md
  - Guides:
      - Choosing and tuning: tuning.md
      - Fine-tuning layer by layer: layers.md
      - Muon and SOAP: matrices.md
      - Averaging: averaging.md
      - Low precision: precision.md
      - Fitting a model in memory: memory.md
      - Devices: devices.md
      - Checkpoints: checkpoints.md
      - Solving smooth problems: smooth.md
      - Troubleshooting: troubleshooting.md
  - Examples:
      - Recipes and scripts: recipes.md
      - Notebooks:
          - notebooks/1_tour.md
          - notebooks/2_paths.md
          - notebooks/3_averaging.md
          - notebooks/4_low_precision.md
          - notebooks/5_functions.md
          - notebooks/6_diagnosis.md
          - notebooks/7_tuning.md
          - notebooks/8_physics.md
  - Reference:
      - API:
          - api/optimizers.md
          - api/chains.md
          - api/schedules.md
          - api/averages.md
          - api/wrappers.md
          - api/memory.md
          - api/state.md
          - api/solvers.md
          - api/extending.md
      - Performance: performance.md
      - Experiments: experiments.md
      - Changelog: changelog.md
  - Internals:
      - Architecture: architecture.md
      - The stored format: format.md
hooks: [docs/pages.py]
extra_css: [site.css]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Signatures come from dataclass fields, which exist only once the module has run.
            force_inspection: true
            extensions: [docs/reference.py]
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
