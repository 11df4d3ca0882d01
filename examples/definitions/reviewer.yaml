# An agent that can look at files, and cannot change them or run anything.
#   berth apply examples/definitions/reviewer.yaml
#   berth run --agent reviewer --file src "Review the error handling."
agent_id: reviewer
description: Reviews code without running it
system_prompt: Review the code in /workspace. Cite a file and line for each finding.
toolset:
  default_enabled: false
  overrides:
    - { name: read, enabled: true }
    - { name: glob, enabled: true }
    - { name: grep, enabled: true }
