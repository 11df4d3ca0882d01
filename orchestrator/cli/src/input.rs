//! Reads files and standard input, up to a size limit. This is where their bytes become text.

use std::io::Read;

use anyhow::{Result, ensure};

pub fn bytes(source: impl Read, limit_mib: u64) -> Result<Vec<u8>> {
    let limit = limit_mib << 20;
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "it is over the limit of {limit_mib} MiB");
    Ok(bytes)
}

/// Reads UTF-8, or the UTF-16 with a byte order mark that Notepad and PowerShell write.
pub fn text(source: impl Read, limit_mib: u64) -> Result<String> {
    let bytes = bytes(source, limit_mib)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed && !text.contains('\0'), "it is not UTF-8 text; save it as UTF-8");
    Ok(text.into_owned())
}

/// An argument's own text, or standard input if it is `-`.
pub fn text_or_stdin(argument: String, limit_mib: u64) -> Result<String> {
    if argument == "-" { text(std::io::stdin(), limit_mib) } else { Ok(argument) }
}
