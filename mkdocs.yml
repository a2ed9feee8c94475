site_name: paramserver
site_dir: build/manual
strict: true
theme:
  name: readthedocs
exclude_docs: "*.py"
validation:
  anchors: warn
nav:
  - Tutorial:
      - Quick start: index.md
      - Your own env: envs.md
      - Seeds, search and comparison: experiments.md
      - Start from your controller and logs: controllers.md
  - Guides:
      - Running a job: running.md
      - Simulators that own the loop: simulators.md
      - Slow simulators: slow-simulators.md
      - Limits: limits.md
      - Choosing an algorithm: algorithms.md
      - Several agents and self-play: agents.md
      - Your own networks and algorithms: extending.md
      - Evaluation: evaluation.md
      - Watch, plot and export: tools.md
      - Resuming: resuming.md
      - Clusters: clusters.md
      - Coming from baselines: baselines.md
      - Troubleshooting: troubleshooting.md
  - Reference:
      - Glossary: glossary.md
      - Settings: settings.md
      - Python API: api.md
      - File formats: formats.md
      - Performance: performance.md
      - Scores: scores.md
      - Architecture: architecture.md
