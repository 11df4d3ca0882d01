//! Changes a text file and keeps its style: its encoding, byte order mark and line ends.

use std::io::Write as _;
use std::sync::Mutex;

use berth_text::{EditError, MAX_EDITED_BYTES, Replacement, TextFile};
use berth_wire::message::{Cause, Edit, ExecutionResult, Fault, Read, Write};
use bytes::Bytes;

use super::{At, content};
use crate::execution::WorkResult;

pub fn edit(request: &Edit) -> WorkResult {
    // Serialise edits, since two concurrent edits of one file would overwrite each other.
    static EDITING: Mutex<()> = Mutex::new(());
    let _editing = EDITING.lock();
    let path = &request.path;
    let bytes = read_start(path)?;
    if bytes.len() > MAX_EDITED_BYTES {
        return Err(fault(path, 0, &EditError::TooLarge));
    }
    let first =
        Replacement { old: &request.old_text, new: &request.new_text, all: request.replace_all };
    let more = request.more.iter().map(|edit| Replacement {
        old: &edit.old_text,
        new: &edit.new_text,
        all: edit.replace_all,
    });
    let mut file = TextFile::decode(&bytes);
    let mut replacements = 0;
    for (index, replacement) in std::iter::once(first).chain(more).enumerate() {
        let count = file.replace(replacement).map_err(|error| fault(path, index, &error))?;
        replacements += count as u32;
    }
    let edited = file.encode();
    if edited.len() > MAX_EDITED_BYTES {
        return Err(fault(path, 0, &EditError::TooLarge));
    }
    content::replace(path.as_ref(), |file| file.write_all(&edited)).at(path)?;
    Ok(ExecutionResult { replacements, ..ExecutionResult::default() }.into())
}

fn fault(path: &str, index: usize, error: &EditError) -> Fault {
    match error {
        EditError::Absent | EditError::Repeated { .. } => {
            let within = index.checked_sub(1).map(|index| format!("more_edits[{index}]."));
            let field = within.unwrap_or_default() + "old_text";
            Fault::invalid(&field, format!("in {path}, {error}"))
        }
        EditError::TooLarge => Fault::new(Cause::Exhausted, format!("{path}: {error}")),
        EditError::Binary | EditError::BrokenUtf16 | EditError::NotUtf8 => {
            Fault::new(Cause::Unready, format!("{path}: {error}"))
        }
    }
}

/// The bytes to write in place of the request's, if any, and a note for the caller.
pub fn restyle(request: &Write) -> Result<(Option<Vec<u8>>, String), Fault> {
    if !request.keep_style {
        return Ok(Default::default());
    }
    let new = str::from_utf8(&request.data)
        .map_err(|error| Fault::invalid("data", format!("keep_style needs UTF-8: {error}")))?;
    // A file that is missing or unreadable has no style to keep. The write reports any real error.
    let old = read_start(&request.path).unwrap_or_default();
    let mut file = TextFile::decode(&old);
    if old.is_empty() || file.is_binary() {
        return Ok(Default::default());
    }
    // The start of a larger file may end inside a character.
    let was_malformed = file.is_malformed() && old.len() <= MAX_EDITED_BYTES;
    if was_malformed && new.contains(char::REPLACEMENT_CHARACTER) {
        let problem = format!(
            "{} is not UTF-8, and the new text has U+FFFD in place of characters that would be \
             lost. Edit around them, or use a program that opens the file in its own encoding",
            request.path
        );
        return Err(Fault::new(Cause::Unready, problem));
    }
    let kept = file.overwrite(new);
    let mut sentences = Vec::new();
    if !kept.is_empty() {
        sentences.push(format!("The file keeps its {}.", kept.join(" and ")));
    }
    if was_malformed && !new.is_ascii() {
        sentences.push("Its old text was not UTF-8, so its encoding has changed.".into());
    }
    Ok((Some(file.encode()), sentences.join(" ")))
}

/// One byte more than may be edited, to show whether the file is too large.
fn read_start(path: &str) -> Result<Bytes, Fault> {
    let request = Read { path: path.into(), offset: 0, limit: MAX_EDITED_BYTES as u64 + 1 };
    Ok(content::read(&request)?.data)
}
