//! Shortens text for the model, and tidies text from it.

/// Keeps the start and the end of a long text, since errors and totals tend to come last.
pub fn clip(text: String, max_characters: usize) -> String {
    let characters = text.chars().count();
    if characters <= max_characters {
        return text;
    }
    let head: String = text.chars().take(max_characters / 2).collect();
    let tail: String = text.chars().skip(characters - max_characters.div_ceil(2)).collect();
    format!("{head}\n[... {} characters left out ...]\n{tail}", characters - max_characters)
}

/// Like [`clip`], to about this many bytes.
pub fn clip_bytes(text: String, max_bytes: usize) -> String {
    let characters = text.chars().count() * max_bytes.min(text.len()) / text.len().max(1);
    clip(text, characters)
}

/// Removes the code fence that models put around JSON even when told not to.
pub fn unfenced(text: &str) -> &str {
    let fenced = text.trim().strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    fenced.map_or(text, |inside| inside.trim_start_matches("json")).trim()
}

/// Joins the words of a text with single spaces.
pub fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_keeps_whole_characters_from_both_ends() {
        assert_eq!(clip("αβγδε".into(), 5), "αβγδε");
        assert_eq!(clip("αβγδεζ".into(), 5), "αβ\n[... 1 characters left out ...]\nδεζ");
    }
}
