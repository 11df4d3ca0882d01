# An environment with more packages, whose sandboxes can reach the package registries and nothing else.
environment_id: science
description: Graphviz and SciPy, and pip for the rest
setup:
  apt: [graphviz]
  pip: [scipy]
network:
  mode: limited
  allow_package_managers: true
