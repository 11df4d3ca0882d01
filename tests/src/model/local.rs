//! Locates the real local model, the only one in the tests that is not scripted.

use std::env;
use std::path::PathBuf;

use crate::repository;

/// The GGUF file that `tests/local-model/fetch` makes.
pub fn local_model() -> PathBuf {
    let tools = env::var_os("BERTH_TOOLS").map_or(repository().join("target/tools"), Into::into);
    let file = tools.join("smollm2.gguf");
    assert!(file.is_file(), "{} is missing: tests/run downloads and converts it", file.display());
    file
}
