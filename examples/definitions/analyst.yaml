# An agent that analyses data, and an environment with extra memory and CPU.
#   berth apply examples/definitions/analyst.yaml
#   berth run --agent analyst --environment roomy --file sales.csv "Which month sold the most?"
agent_id: analyst
description: Answers questions about data files
system_prompt: |
  You analyse the files in /workspace.
  Compute every figure with the python tool, and say how you got it.
model:
  max_output_tokens: 4000
toolset: {} # every built-in tool
limits:
  max_steps: 40
  turn_timeout: 15m
  command_timeout: 5m
---
environment_id: roomy
description: More memory and CPU, and no network
resources:
  memory_bytes: 2GiB
  cpus: 1.5
variables:
  TZ: UTC
