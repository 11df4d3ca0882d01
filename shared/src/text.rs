//! Text that a client has read from a file and sent in a string field.

/// Most languages keep a file's byte order mark when they read it as UTF-8, so it arrives here as a
/// character.
pub fn without_bom(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}
