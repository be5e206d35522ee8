site_name: accel
theme: readthedocs
markdown_extensions: [tables, fenced_code]
exclude_docs: flag_tables.py
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - Guides:
      - guides/first-run.md
      - guides/move-a-script.md
      - guides/port-to-ascend.md
      - guides/fine-tune.md
      - guides/scale-up.md
      - guides/test-in-ci.md
      - guides/write-a-backend.md
      - guides/troubleshooting.md
  - Your own code:
      - engines.md
      - parallelism.md
      - fusing.md
      - rehearsing.md
      - full-size.md
      - simulator.md
      - testing.md
      - launching.md
      - api.md
  - The accel command:
      - commands.md
      - models.md
      - data.md
      - chat.md
      - runs.md
      - tracking.md
  - Reference:
      - backends.md
      - ascend.md
      - planning.md
      - deepspeed-configs.md
      - checkpoints.md
      - performance.md
      - cpu-kernels.md
      - architecture.md
