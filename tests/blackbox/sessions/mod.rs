//! Sessions, through the orchestrator's API.
