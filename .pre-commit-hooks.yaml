- id: d9mlint
  name: d9mlint
  description: Report what makes two runs of a training script differ.
  entry: d9mlint check
  language: python
  types_or: [python, jupyter, yaml, json, toml]
  require_serial: true
  minimum_pre_commit_version: 2.9.2

- id: d9mlint-fix
  name: d9mlint --fix
  description: Rewrite what makes two runs of a training script differ.
  entry: d9mlint check --fix
  language: python
  types_or: [python, jupyter, yaml, json, toml]
  require_serial: true
  minimum_pre_commit_version: 2.9.2
