site_name: epochwise
site_description: Whole epochs, exact ranks and one shared cache for PyTorch-Ignite and MONAI engines.
theme: readthedocs
nav:
  - Getting started: index.md
  - Plain loops: loops.md
  - Epochs: epochs.md
  - Ranks: ranks.md
  - Cache: cache.md
  - Resume: resume.md
  - Inference: inference.md
  - Loaders: loaders.md
  - Bundles: bundles.md
  - Clusters: clusters.md
  - Moving over: moving.md
  - Symptom to cause: symptoms.md
  - Architecture: architecture.md
  - Benchmarks: benchmarks.md
  - API reference: api.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            filters: ["!^_", "!^check_worker"]
