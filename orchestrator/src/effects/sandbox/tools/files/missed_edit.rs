//! Explains why an edit did not apply, by trying it again on a copy of the file.

use berth_machine::tools::files::Edit;
use berth_text::{EditError, Replacement, TextFile};

use super::{Call, inspect, look_alike};
use crate::secrets::Mask;

/// In a larger file, no near match is looked for.
const MAX_SEARCHED_BYTES: usize = 4 << 20;
const MAX_SHOWN_LINES: usize = 40;
const MAX_SHOWN_CHARACTERS: usize = 500;
/// The share of their pairs of letters that two lines must have in common to count as near.
const MIN_SIMILARITY: f64 = 0.5;

/// `None` if the file has changed since, so that the edit would now apply.
pub async fn explain(call: &Call<'_>, edit: &Edit) -> Option<String> {
    let content = inspect::content(call, &edit.file_path).await.ok()?;
    let (mask, edit) = (call.job.secrets.mask.clone(), edit.clone());
    tokio::task::spawn_blocking(move || first_failure(&content, &edit, &mask)).await.ok()?
}

fn first_failure(content: &[u8], edit: &Edit, mask: &Mask) -> Option<String> {
    let path = &edit.file_path;
    let mut file = TextFile::decode(content);
    let texts = edit.edits.iter().flat_map(|one| [&*one.old_string, &*one.new_string]);
    let texts = mask.restore(&Vec::from_iter(texts), &file.text()).ok()?;
    for (index, (one, [old, new])) in edit.edits.iter().zip(texts.as_chunks().0).enumerate() {
        let all = one.replace_all.unwrap_or(false);
        let name = match edit.edits.len() {
            1 => "old_string".into(),
            _ => format!("No edit was made: edits[{index}].old_string"),
        };
        let after = if index == 0 { "" } else { " after the edits before it" };
        match file.replace(Replacement { old, new, all }) {
            Ok(_) => {}
            Err(EditError::Repeated { count, lines }) => {
                let more = if count > lines.len() { ", ..." } else { "" };
                let lines = Vec::from_iter(lines.iter().map(usize::to_string)).join(", ");
                return Some(format!(
                    "{name} occurs {count} times in {path}{after}, on lines {lines}{more}. Add \
                     the lines around the one that you mean, or set replace_all."
                ));
            }
            Err(EditError::Absent) => {
                // Masked first, so that the comparison tells nothing about a secret.
                let mut texts = [file.shown(), old.clone(), new.clone()];
                texts.iter_mut().for_each(|text| mask.text(text));
                let [text, old, new] = &texts;
                let advice = advice(text, old, new);
                return Some(format!("{name} does not occur in {path}{after}. {advice}"));
            }
            Err(_) => return None,
        }
    }
    None
}

fn advice(text: &str, old: &str, new: &str) -> String {
    const READ_AGAIN: &str = "Read the file again, and copy the text exactly.";
    if text.len() > MAX_SEARCHED_BYTES {
        return READ_AGAIN.into();
    }
    let line_at = |offset: usize| text[..offset].matches('\n').count();
    if let Some(found) = look_alike::find(text, old) {
        let difference = if text[found.clone()] == *old.trim_ascii() {
            "the white space at its start or end".into()
        } else {
            look_alike::difference(old.trim_ascii(), &text[found.clone()])
        };
        let (first, last) = (line_at(found.start), line_at(found.end));
        let lines = numbered(text, first, last - first + 1);
        return format!("The nearest match differs in {difference}. Copy it from here:\n{lines}");
    }
    let is_numbered = |line: &str| {
        line.split_once('\t').is_some_and(|(number, _)| number.trim().parse::<u64>().is_ok())
    };
    if old.lines().all(is_numbered) {
        return "Leave out the number and the tab that read puts before each line.".into();
    }
    let Some(first) = most_similar(text, old) else { return READ_AGAIN.into() };
    let lines = numbered(text, first, old.lines().count());
    let done = if !new.trim().is_empty() && !old.contains(new) && text.contains(new) {
        "The file has new_string, so the edit may be made already. "
    } else {
        ""
    };
    format!("{done}The nearest match is below. Copy from it, or read the file again:\n{lines}")
}

/// The index of the line at which the text most like `old` starts. It is found by the longest line
/// of `old`, and among equals by how many other lines agree.
fn most_similar(text: &str, old: &str) -> Option<usize> {
    let lines = Vec::from_iter(text.lines().map(str::trim));
    let wanted = Vec::from_iter(old.lines().map(str::trim).take(MAX_SHOWN_LINES));
    let (offset, longest) = wanted.iter().enumerate().max_by_key(|(_, line)| line.len())?;
    let scored = lines.iter().enumerate().filter_map(|(index, line)| {
        // A much shorter line cannot be similar enough.
        if line.len() * 3 < longest.len() || line.is_empty() {
            return None;
        }
        let similarity = strsim::sorensen_dice(line, longest);
        let first = index.saturating_sub(offset);
        let agreeing = lines[first..].iter().zip(&wanted).filter(|(one, other)| one == other);
        (similarity >= MIN_SIMILARITY).then(|| (similarity + agreeing.count() as f64, first))
    });
    scored.rev().max_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, first)| first)
}

fn numbered(text: &str, first: usize, count: usize) -> String {
    let lines = text.lines().zip(1..).skip(first).take(count.min(MAX_SHOWN_LINES));
    let show = |(line, number): (&str, usize)| match line.char_indices().nth(MAX_SHOWN_CHARACTERS) {
        Some((end, _)) => format!("{number:>6}\t{}…\n", &line[..end]),
        None => format!("{number:>6}\t{line}\n"),
    };
    let more = if count > MAX_SHOWN_LINES { "[Use read for the rest.]" } else { "" };
    lines.map(show).collect::<String>() + more
}

#[cfg(test)]
mod tests {
    use berth_machine::tools::files;

    use super::*;

    const FILE: &str = "def a():\r\n\treturn total(1)\r\n\r\ndef b():\r\n\treturn total(1)\r\n";

    fn explained(content: &str, edits: &[(&str, &str)]) -> String {
        let edits = edits.iter().map(|(old, new)| files::Replacement {
            old_string: (*old).into(),
            new_string: (*new).into(),
            replace_all: None,
        });
        let edit = Edit { file_path: "f".into(), edits: edits.collect() };
        let mask = Mask::new([0; 32], [("KEY", "swordfish’s-99")]);
        first_failure(content.as_bytes(), &edit, &mask).unwrap()
    }

    #[test]
    fn a_miss_says_why_and_shows_the_nearest_lines() {
        let second = "     4\tdef b():\n     5\t\treturn total(1)\n";
        for (old, words, end) in [
            ("def b():\n    return", "it has 1 tab where you have 4 spaces", second),
            ("  def b():", "white space at its start or end", "     4\tdef b():\n"),
            ("def b():\r\n\treturn total(1)\n", "1 carriage return", second),
            ("def b():\n\treturn totals(2)", "nearest match is below", second),
            ("     4\tdef b():", "Leave out the number", ""),
            ("something else", "Read the file again", ""),
            ("total", "occurs 2 times in f, on lines 2, 5.", "replace_all."),
        ] {
            let text = explained(FILE, &[(old, "new")]);
            assert!(text.contains(words) && text.ends_with(end), "{old:?}: {text}");
        }
        assert!(explained(FILE, &[("def c():", "def b():")]).contains("made already"));
        let text = explained(FILE, &[("def a", "def b"), ("def b", "def c")]);
        assert!(text.starts_with("No edit was made: edits[1].old_string occurs 2"), "{text}");
    }

    #[test]
    fn a_near_miss_tells_nothing_about_a_secret() {
        let text = explained("password = swordfish’s-99\n", &[("password = swordfish's-99", "")]);
        assert!(!text.contains("2019") && !text.contains("sword"), "{text}");
    }
}
