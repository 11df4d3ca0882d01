# An environment with packages, whose sandboxes can reach PyPI and nothing else.
environment_id: science
description: pandas and matplotlib, and pip for the rest
setup:
  apt: [graphviz]
  pip: [pandas, matplotlib]
network:
  mode: limited
  allowed_hosts: [pypi.org, "*.pythonhosted.org"]
