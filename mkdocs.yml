site_name: jaxopt_lite
use_directory_urls: false  # so that site/index.html opens without a server

theme:
  name: material
  font: false  # it would come from another host
  features: [content.code.copy]

nav:
  - Installing and examples: index.md
  - fitting.md
  - starts.md
  - groups.md
  - shapes.md
  - Errors: errors.md
  - saving.md
  - solvers.md
  - constraints.md
  - sparse.md
  - optax.md
  - pictures.md
  - scale.md
  - gpu.md
  - Results and statuses: results.md
  - scipy.md
  - lmfit.md
  - benchmarks.md
  - architecture.md
  - reference.md

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
