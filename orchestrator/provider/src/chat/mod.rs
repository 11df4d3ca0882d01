//! The Chat Completions protocol, used by OpenAI and many compatible servers. Encoding and decoding
//! do no I/O.

mod decode;
mod encode;

pub(crate) use decode::decode;
pub(crate) use encode::encode;
