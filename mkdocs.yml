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
  - tutorial.md
  - choosing.md
  - Training: [gangs.md, data.md, batches.md, training.md, checkpoints.md, jobs.md, processes.md, boosting.md, frameworks.md]
  - Tuning: [trials.md, trials-distributed.md, sklearn.md]
  - Tasks, pools and locks: [tasks.md, pool.md, readiness.md, locks.md]
  - Running a cluster: [deployment.md, sharing.md, inspection.md]
  - Reference: [options.md, errors.md, guarantees.md, large-values.md, migrating.md, api.md, benchmarks.md]
  - Maintaining it: [architecture.md, development.md]
