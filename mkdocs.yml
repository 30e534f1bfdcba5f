site_name: epochwise
site_description: Whole epochs, exact ranks and one shared cache for PyTorch-Ignite and MONAI engines.
theme: readthedocs
extra_css: [style.css]
exclude_docs: "*.py"
nav:
  - Start: index.md
  - Concepts: concepts.md
  - Tutorials:
      - A MONAI engine: tutorial-engine.md
      - A plain loop: tutorial-loop.md
      - A bundle: tutorial-bundle.md
  - Your job:
      - Engines: engines.md
      - Plain loops: loops.md
      - Prefetchers and other loops: loop-shapes.md
      - Bundles: bundles.md
  - Your data:
      - Datasets and loaders: loaders.md
      - Data of unknown length: epochs.md
      - Shards: shards.md
      - The cache: cache.md
      - Making a job fast: augmentation.md
  - Several processes:
      - Training: ranks.md
      - The same model: same-model.md
      - Evaluation: evaluation.md
      - GPUs: gpus.md
      - Clusters: clusters.md
  - Resuming:
      - Training: resume.md
      - What is saved: checkpoints.md
      - Fine-tuning and deployment: fine-tuning.md
      - Inference: inference.md
  - Finding a fault:
      - Verifying a job: verify.md
      - Profiling: profile.md
      - Logging: monitoring.md
      - Hangs: hangs.md
      - Errors and remedies: symptoms.md
  - Look-up:
      - Reference: api.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
validation:
  anchors: warn
