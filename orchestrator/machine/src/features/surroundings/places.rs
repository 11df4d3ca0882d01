//! The paths that a tool call mentions, which show the folders that work has reached.

use serde_json::Value;

use crate::core::tools::parse_arguments;

const MAX_PLACES: usize = 32;
const MAX_PATH_BYTES: usize = 1_024;
/// A long script names its files early, if at all.
const MAX_SCANNED_WORDS: usize = 2_000;

/// Any word of a command or cell may be a path. The sandbox ignores those that name nothing.
pub fn of_call(arguments_json: &str) -> Vec<String> {
    let arguments = parse_arguments(arguments_json).unwrap_or_default();
    let text = |name: &str| arguments.get(name).and_then(Value::as_str);
    let paths = ["file_path", "path", "workdir"].into_iter().filter_map(text);
    let programs = ["command", "code"].into_iter().filter_map(text);
    let mut words = Vec::from_iter(programs.flat_map(words).take(MAX_SCANNED_WORDS));
    words.sort_by_key(|word| !word.contains('/'));

    let mut places: Vec<String> = Vec::new();
    for place in paths.chain(words) {
        let is_new = places.len() < MAX_PLACES && !places.iter().any(|known| known == place);
        if is_new && place.len() <= MAX_PATH_BYTES && !place.contains('\0') {
            places.push(place.into());
        }
    }
    places
}

fn words(program: &str) -> impl Iterator<Item = &str> {
    let is_separator = |it: char| it.is_whitespace() || "\"'`;&|<>(){},=:*?$".contains(it);
    program.split(is_separator).filter(|word| !word.is_empty() && !word.starts_with('-'))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn paths_come_first_and_a_files_content_is_not_searched() {
        let call =
            json!({ "command": "cd api&&pytest -q 'tests/a.py::t' src/*.py", "workdir": "a b" });
        assert_eq!(
            of_call(&call.to_string()),
            ["a b", "tests/a.py", "src/", "cd", "api", "pytest", "t", ".py"]
        );
        assert_eq!(of_call(r#"{"file_path": "a", "content": "b/c"}"#), ["a"]);
    }
}
