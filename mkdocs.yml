site_name: secure-fed
site_dir: build/docs
strict: true
use_directory_urls: false  # so that the pages open from a disk
theme: {name: readthedocs, highlightjs: false, navigation_depth: 2}  # highlight.js would be fetched
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
markdown_extensions:
  - toc:
      slugify: !!python/name:markdown.extensions.toc.slugify_unicode
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_source: false, show_root_heading: true, members_order: source, filters: ["!^_"]}
nav:
  - Start:
      - index.md
      - tutorial.md
      - glossary.md
  - Use:
      - usage.md
      - data.md
      - images.md
      - tasks.md
      - clinical.md
      - study.md
      - models.md
      - methods.md
      - deployment.md
      - site.md
      - next-study.md
      - own-method.md
      - aggregation.md
      - flower.md
      - api.md
  - Privacy:
      - privacy.md
      - shared-noise.md
      - audit.md
      - threat-model.md
  - Figures:
      - accuracy.md
      - performance.md
  - Inside:
      - architecture.md
      - protocol.md
      - history.md
      - formats.md
