# `make docs` builds this site into site/. dev/manual/ generates the reference, and brings in the
# projects' READMEs and the source files that pages link to.
site_name: train-toolkit
site_description: A training toolkit for PyTorch, whose runs resume exactly.
strict: true
use_directory_urls: false  # so that the pages can also be opened as files
hooks: [dev/mkdocs_hooks.py]
watch: [README.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # web fonts would need a network
  features:
    - content.code.copy
    - navigation.footer
    - navigation.prune
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site.css]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's rule for anchors, so that a link works both there and here.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths:
            - .
            - projects/detection
            - projects/diffusion
            - projects/hsivi
            - projects/knn
            - projects/language
            - projects/segmentation
            - projects/self_supervised
            - projects/template
            - projects/video
          options:
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            line_length: 88
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            separate_signature: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Getting started: getting_started.md
      - Terms: terms.md
      - Coming from:
          - Lightning: coming_from/lightning.md
          - Hugging Face's Trainer: coming_from/trainer.md
          - Detectron2: coming_from/detectron2.md
          - Other libraries: migrating.md
  - How to:
      - Train my own model:
          - how_to/own_model.md
          - fit.md
          - configs.md
          - optimizers.md
          - model_zoo.md
      - Use my own data:
          - how_to/own_data.md
          - data.md
          - augmentation.md
          - targets.md
          - deep_images.md
          - huggingface_datasets.md
          - streams.md
          - changed_data.md
      - Write my own method:
          - how_to/own_method.md
          - extending.md
      - Run on my cluster:
          - how_to/cluster.md
          - clusters.md
          - slurm.md
          - devices.md
          - large_models.md
      - Go faster:
          - how_to/faster.md
          - speed.md
      - Compare and use results:
          - studies.md
          - prediction.md
          - rules.md
  - Projects:
      - Segmentation: projects/segmentation/README.md
      - Detection: projects/detection/README.md
      - Self-supervised learning: projects/self_supervised/README.md
      - Language: projects/language/README.md
      - kNN classification: projects/knn/README.md
      - Diffusion: projects/diffusion/README.md
      - HSIVI: projects/hsivi/README.md
      - Video diffusion: projects/video/README.md
      - Template: projects/template/README.md
  - Reference:
      - Overview: reference/index.md
      - Commands: reference/commands.md
      - Config keys: config_reference.md
      - The projects' keys: reference/project_keys.md
      # The hooks add a page for each registry and each module to these two sections.
      - Components:
          - All components: reference/components.md
      - Python API:
          - All names: reference/api.md
  - Troubleshooting: troubleshooting.md
  - About:
      - README: about/readme.md
      - tested.md
      - architecture.md
      - Contributing: about/contributing.md
