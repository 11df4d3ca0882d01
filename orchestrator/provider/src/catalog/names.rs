//! Reduces the many spellings of a model's name to one.

/// How a snapshot's name ends. `0` stands for any digit.
const SNAPSHOTS: [&str; 4] = ["-00000000", "-0000-00-00", "-latest", "-default"];

/// The name without any path, `:tag` or additions of Bedrock's, and with dashes for `.` and `@`.
pub fn key(model: &str) -> String {
    let model = model.rsplit('/').next().unwrap_or_default().trim().to_ascii_lowercase();
    // OpenAI's fine-tuned models are `ft:BASE:OWNER…`, and are priced by their base.
    let parts = if model.starts_with("ft:") { 2 } else { 1 };
    let model = Vec::from_iter(model.split(':').take(parts)).join(":");
    // Bedrock's are `REGION.MAKER.MODEL-v1:0`.
    let model = match model.split_once("anthropic.").or(model.split_once("openai.")) {
        Some((_, rest)) => strip_end(rest, "-v0").unwrap_or(rest),
        None => &model,
    };
    model.replace(['.', '@'], "-")
}

/// The model of which `key` is a snapshot, or else `key` itself.
pub fn undated(key: &str) -> &str {
    SNAPSHOTS.iter().find_map(|end| strip_end(key, end)).unwrap_or(key)
}

/// How many words two keys share at their start.
pub fn shared_words(one: &str, other: &str) -> usize {
    one.split('-').zip(other.split('-')).take_while(|(one, other)| one == other).count()
}

fn strip_end<'a>(text: &'a str, pattern: &str) -> Option<&'a str> {
    let (start, end) = text.split_at_checked(text.len().checked_sub(pattern.len())?)?;
    let fits =
        |(byte, wanted): (u8, u8)| byte == wanted || (wanted == b'0' && byte.is_ascii_digit());
    end.bytes().zip(pattern.bytes()).all(fits).then_some(start)
}
