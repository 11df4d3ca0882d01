//! Reads the markup that a model leaves in its text when its server does not parse it: `thinking`
//! and printed `calls`. An answer may also talk about such markup, which `quoting` tells apart.

pub(crate) mod calls;
mod quoting;
pub(crate) mod thinking;
