# `make docs` builds this site into site/ with Zensical. First dev/manual/ gathers docs/, the READMEs
# and the source files that they link to in build/manual/.
site_name: train-toolkit
site_description: A training toolkit for PyTorch, whose runs resume exactly.
docs_dir: build/manual
use_directory_urls: false  # so that the pages can also be opened as files

theme:
  font: false  # web fonts would need a network
  features:
    - content.code.copy
    - navigation.footer
    - navigation.prune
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

nav:
  - Overview: index.md
  - tutorial.md
  - runs.md
  - configs.md
  - fit.md
  - data.md
  - augmentation.md
  - streams.md
  - extending.md
  - clusters.md
  - speed.md
  - studies.md
  - prediction.md
  - coming_from.md
  - troubleshooting.md
  - results.md
  - Projects:
      - projects/segmentation/README.md
      - projects/detection/README.md
      - projects/self_supervised/README.md
      - projects/language/README.md
      - projects/knn/README.md
      - projects/diffusion/README.md
      - projects/hsivi/README.md
      - projects/video/README.md
      - projects/template/README.md
  - Reference:
      - reference/commands.md
      - config_reference.md
      - reference/project_keys.md
      - reference/components.md
      - reference/api.md
  - About:
      - architecture.md
      - about/changelog.md
      - about/contributing.md
