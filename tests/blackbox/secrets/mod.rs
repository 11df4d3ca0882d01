//! Vaults, masking and repositories.
