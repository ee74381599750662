site_name: optx
site_description: Fast, composable optimizers for JAX that are right in low precision.
theme:
  name: material
  font: false
  features: [content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
nav:
  - Training with optx: index.md
  - Moving from Optax or torch: migrating.md
  - Choosing an optimizer: choosing.md
  - Tuning a run: tuning.md
  - Fine-tuning layer by layer: layers.md
  - Recipes: recipes.md
  - Solving smooth problems: smooth.md
  - Muon and SOAP: matrices.md
  - Averaging: averaging.md
  - Low precision: precision.md
  - Fitting a model in memory: memory.md
  - Long runs: long-runs.md
  - Devices: devices.md
  - A native loop on a CPU: fused.md
  - Checkpoints: checkpoints.md
  - Troubleshooting: troubleshooting.md
  - Performance: performance.md
  - Experiments: experiments.md
  - Architecture: architecture.md
  - API reference: api.md
exclude_docs: "*.py"
validation:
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
