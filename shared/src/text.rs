//! Text that a client has read from a file and sent in a string field.

/// Most languages keep a file's byte order mark when they read it as UTF-8, so it arrives here as a
/// character.
pub fn without_bom(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

/// Prepares a `.gitignore` line for the `ignore` crate, which reads `{a,b}` as alternatives. Git
/// reads it literally.
pub fn escape_braces(line: &str) -> String {
    let (mut escaped, mut is_escaped) = (String::new(), false);
    for character in line.chars() {
        if matches!(character, '{' | '}') && !is_escaped {
            escaped.push('\\');
        }
        is_escaped = character == '\\' && !is_escaped;
        escaped.push(character);
    }
    escaped
}
