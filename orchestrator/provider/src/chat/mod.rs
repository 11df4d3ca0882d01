//! Chat Completions, as OpenAI and the many compatible servers speak it.

mod decode;
mod encode;

pub(crate) use decode::decode;
pub(crate) use encode::encode;
