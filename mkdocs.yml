site_name: paramserver
site_dir: build/manual
strict: true
theme:
  name: readthedocs
exclude_docs: "*.py"
validation:
  anchors: warn
nav:
  - Quick start: index.md
  - Your problem:
      - Your own env: envs.md
      - Observations, actions and rewards: spaces.md
      - Simulators that own the loop: simulators.md
      - Slow simulators: slow-simulators.md
      - Start from your controller and logs: controllers.md
      - Limits: limits.md
      - Several agents and self-play: agents.md
  - Running:
      - Running a job: running.md
      - Clusters: clusters.md
      - Failures and resuming: resuming.md
      - Troubleshooting: troubleshooting.md
  - Results:
      - Evaluation: evaluation.md
      - Seeds, search and comparison: experiments.md
      - Watch, plot and export: tools.md
  - Algorithms:
      - Choosing an algorithm: algorithms.md
      - Your own networks and algorithms: extending.md
      - Coming from baselines: baselines.md
  - Reference:
      - Settings: settings.md
      - Python API: api.md
      - File formats: formats.md
      - Performance: performance.md
      - Scores: scores.md
      - Architecture: architecture.md
