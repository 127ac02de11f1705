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
hooks: [docs/navigation.py]  # takes the navigation from the table of contents in index.md
exclude_docs: |
  *.py
  __pycache__/
