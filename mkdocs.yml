site_name: dask-gang
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            heading_level: 3
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            filters: ["!^_"]
nav:
  - index.md
  - Features: [locks.md, gangs.md, data.md, processes.md, training.md, checkpoints.md, frameworks.md, jobs.md, tasks.md, readiness.md, pool.md, trials.md, trials-distributed.md, trials-steering.md, sklearn.md, inspection.md]
  - Running it: [guarantees.md, large-values.md, deployment.md, sharing.md, migrating.md]
  - Reference: [api.md, journal.md, benchmarks.md]
  - Maintaining it: [architecture.md, development.md]
