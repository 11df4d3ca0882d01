//! Finds the file that the model meant, when its name is slightly different.
//!
//! The other file is only named, never used in the call's place: a policy has not judged its path.

use berth_api::sandbox::v1::FileType;
use unicode_normalization::UnicodeNormalization;

use super::look_alike::{self, fold};
use super::{Call, inspect};

/// Linux allows no longer name.
const MAX_NAME_BYTES: usize = 255;
/// How many folders of one path are listed.
const MAX_LISTINGS: usize = 8;

/// Why `path` does not exist, and what to do.
pub async fn explain(call: &Call<'_>, path: &str) -> Option<String> {
    // The part of the path that exists, with its names corrected.
    let mut found = String::new();
    let mut differences = Vec::new();
    let (mut first_missing, mut listings) = (None, 0);
    for part in path.split_inclusive('/') {
        let name = part.trim_end_matches('/');
        let here = format!("{found}{name}");
        if name.is_empty() {
            found += part;
            continue;
        }
        match inspect::stat(call, &here).await {
            Ok(_) => {
                found += part;
                continue;
            }
            Err(error) if !inspect::is_missing(&error) => return None,
            Err(_) => {}
        }
        let missing = first_missing.get_or_insert(here);
        listings += 1;
        let names = inspect::names(call, &found).await.unwrap_or_default();
        if names.iter().any(|other| other == name) {
            return Some(format!(
                "The name {missing} is not valid UTF-8. Reach it in bash, with * for each \u{fffd}."
            ));
        }
        let (Some(near), ..=MAX_LISTINGS) = (nearest(name, &names), listings) else {
            let within =
                if missing == path { String::new() } else { format!(", nor does {missing}") };
            return Some(format!("{path} does not exist{within}. Find it with glob."));
        };
        if looks_the_same(name, near) {
            differences.push(look_alike::difference(name, near));
        }
        found += &format!("{near}{}", &part[name.len()..]);
    }

    if first_missing.is_some() {
        let mut text = format!("{path} does not exist. Did you mean \"{found}\"?");
        text.extend(differences.iter().map(|it| format!(" The name differs in {it}.")));
        return Some(text);
    }
    let link = inspect::stat(call, path).await.ok()?;
    let target = &link.link_target;
    (link.r#type() == FileType::Symlink)
        .then(|| format!("{path} is a link to {target}, which does not exist. Find it with glob."))
}

fn looks_the_same(one: &str, other: &str) -> bool {
    fold(one).to_lowercase() == fold(other).to_lowercase()
}

/// A name that looks the same, or else one that is a typing error away.
fn nearest<'a>(name: &str, names: &'a [String]) -> Option<&'a str> {
    if name.len() > MAX_NAME_BYTES {
        return None;
    }
    let names = || names.iter().map(String::as_str).filter(|other| other.len() <= MAX_NAME_BYTES);
    let folded = fold(name);
    let look_alike = names().find(|other| fold(other) == folded);
    look_alike.or_else(|| names().find(|other| looks_the_same(name, other))).or_else(|| {
        let most = (name.chars().count() / 4).min(2);
        let close = names().filter(|other| other.len().abs_diff(name.len()) <= 2 * most);
        let (distance, near) = close.map(|it| (strsim::osa_distance(name, it), it)).min()?;
        (distance <= most).then_some(near)
    })
}

/// Whether this often stands for another character in a name, or has another normal form.
fn is_often_confused(character: char) -> bool {
    !character.is_ascii() || " -'\"".contains(character)
}

/// A warning if a name in `path`, which was just written, has a neighbour that looks the same.
pub async fn twin(call: &Call<'_>, path: &str) -> Option<String> {
    let (mut folder, mut listings) = (String::new(), 0);
    for part in path.split_inclusive('/') {
        let name = part.trim_end_matches('/');
        if name.contains(is_often_confused) && listings < MAX_LISTINGS {
            listings += 1;
            let names = inspect::names(call, &folder).await.ok()?;
            let folded = fold(name);
            if let Some(twin) = names.iter().find(|it| *it != name && fold(it) == folded) {
                return Some(format!(
                    "There is also \"{folder}{twin}\". Its name differs in {}. If you meant that \
                     one, write there, and remove what this call made.",
                    look_alike::difference(name, twin)
                ));
            }
        }
        folder += part;
    }
    None
}

/// The glob with `*` for each character that may be a look-alike, if it has any.
pub fn loosened(pattern: &str) -> Option<String> {
    if !pattern.contains(is_often_confused) || pattern.contains(['[', '{', '\\']) {
        return None;
    }
    let mut loose = String::new();
    // Two stars together would mean something else.
    let mut follows_added_star = false;
    for character in pattern.nfc() {
        if is_often_confused(character) {
            loose.extend((!loose.ends_with('*')).then_some('*'));
            follows_added_star = true;
        } else if character != '*' || !follows_added_star {
            loose.push(character);
            follows_added_star = false;
        }
    }
    Some(loose)
}

/// Describes the first of `paths` that has a look-alike of every literal part of `pattern`.
pub fn near_match(pattern: &str, paths: &[String]) -> Option<String> {
    paths.iter().find_map(|path| {
        let mut difference = None;
        for literal in pattern.split(['*', '?', '/']).map(str::trim) {
            if literal.contains(is_often_confused) && !path.contains(literal) {
                let actual = &path[look_alike::find(path, literal)?];
                difference.get_or_insert_with(|| look_alike::difference(literal, actual));
            }
        }
        Some(format!("Did you mean \"{path}\"? The name differs in {}.", difference?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_look_alike_comes_before_a_typing_error_and_an_unrelated_name_is_not_offered() {
        let names = ["a b.txt2", "a\u{a0}b.txt", "README.md", "main.py", "b.c"].map(String::from);
        for (name, expected) in [
            ("a b.txt", Some("a\u{a0}b.txt")),
            ("readme.md", Some("README.md")),
            ("mian.py", Some("main.py")),
            ("test.py", None),
            ("a.c", None),
        ] {
            assert_eq!(nearest(name, &names), expected, "{name}");
        }
    }

    #[test]
    fn a_loosened_glob_gains_no_double_star() {
        assert_eq!(loosened("**/* at 9 *.png").as_deref(), Some("**/*at*9*.png"));
        assert_eq!(loosened("cafe\u{301} é/x").as_deref(), Some("caf*/x"));
        assert_eq!(loosened("**/*.py"), None);
    }
}
