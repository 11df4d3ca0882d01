//! Toolsets, client tools, policy, hooks and guards.
