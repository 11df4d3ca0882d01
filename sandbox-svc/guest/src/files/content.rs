//! Reads, writes and edits one file. Writes and edits are atomic.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read as _, Seek, SeekFrom, Write as _};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use berth_wire::message::{Cause, Content, Edit, ExecutionResult, Fault, Read, Write};
use memchr::memmem;

use super::At;
use super::draft::Draft;
use crate::execution::{Done, WorkResult};

const MAX_EDITED_BYTES: usize = 32 << 20;
const MAX_LINKS: usize = 40;

pub fn read(request: &Read) -> Result<Content, Fault> {
    let read = || {
        let mut file = open(request.path.as_ref(), OpenOptions::new().read(true))?;
        let size = file.metadata()?.len();
        file.seek(SeekFrom::Start(request.offset))?;
        let mut data = Vec::new();
        file.take(request.limit).read_to_end(&mut data)?;
        // Files in /proc report a size of zero.
        let end = if data.is_empty() { 0 } else { request.offset + data.len() as u64 };
        Ok(Content { size: size.max(end), data: data.into() })
    };
    read().at(&request.path)
}

pub fn write(request: &Write) -> WorkResult {
    replace(request.path.as_ref(), |file| file.write_all(&request.data)).at(&request.path)?;
    Ok(Done::default())
}

/// Writes a new file, under another name if its own is taken.
pub fn add(request: &Write) -> WorkResult {
    let add = || {
        let (draft, mut file) = create_draft(request.path.clone().into())?;
        file.write_all(&request.data)?;
        draft.add_beside_target()
    };
    let path = add().at(&request.path)?.to_string_lossy().into_owned();
    Ok(ExecutionResult { path, ..ExecutionResult::default() }.into())
}

pub fn edit(request: &Edit) -> WorkResult {
    // Serialise edits, since two concurrent edits of one file would overwrite each other.
    static EDITING: Mutex<()> = Mutex::new(());
    let _editing = EDITING.lock();
    let Content { data, .. } =
        read(&Read { path: request.path.clone(), offset: 0, limit: MAX_EDITED_BYTES as u64 + 1 })?;
    let (edited, replacements) = substitute(&data, request)?;
    replace(request.path.as_ref(), |file| file.write_all(&edited)).at(&request.path)?;
    Ok(ExecutionResult { replacements, ..ExecutionResult::default() }.into())
}

fn substitute(content: &[u8], request: &Edit) -> Result<(Vec<u8>, u32), Fault> {
    let Edit { path, old_text, new_text, replace_all } = request;
    let too_large = || {
        let problem = format!("{path}: an edited file may have {MAX_EDITED_BYTES} bytes; use sed");
        Fault::new(Cause::Exhausted, problem)
    };
    if content.len() > MAX_EDITED_BYTES {
        return Err(too_large());
    }
    if content.starts_with(b"\xFF\xFE") || content.starts_with(b"\xFE\xFF") {
        let problem = format!("{path} is UTF-16; convert it with `iconv -f UTF-16 -t UTF-8` first");
        return Err(Fault::new(Cause::Unready, problem));
    }
    // Callers write "\n" whatever the file uses, and a file with CRLF line endings must keep them.
    let count = |needle: &str| memmem::find_iter(content, needle).count();
    let crlf = |text: &str| text.replace("\r\n", "\n").replace('\n', "\r\n");
    let crlf_lines = count("\r\n");
    let (old, new) = if crlf_lines > 0 && (crlf_lines == count("\n") || count(old_text) == 0) {
        (crlf(old_text), crlf(new_text))
    } else {
        (old_text.clone(), new_text.clone())
    };
    let found = count(&old);
    if found == 0 {
        let problem = format!("it does not occur in {path}; it must match exactly, spaces too");
        return Err(Fault::invalid("old_text", problem));
    }
    if found > 1 && !replace_all {
        let problem = format!(
            "it occurs {found} times in {path}; add the lines around it, or set replace_all"
        );
        return Err(Fault::invalid("old_text", problem));
    }
    let size = content.len() - found * old.len() + found * new.len();
    if size > MAX_EDITED_BYTES {
        return Err(too_large());
    }
    let mut edited = Vec::with_capacity(size);
    let mut copied = 0;
    for start in memmem::find_iter(content, &old) {
        edited.extend_from_slice(&content[copied..start]);
        edited.extend_from_slice(new.as_bytes());
        copied = start + old.len();
    }
    edited.extend_from_slice(&content[copied..]);
    Ok((edited, found as u32))
}

/// Opens only a regular file, since a pipe or a device could block or never end.
pub fn open(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(nix::libc::O_NONBLOCK | nix::libc::O_NOCTTY).open(path)?;
    match file.metadata()?.file_type() {
        kind if kind.is_file() => Ok(file),
        kind if kind.is_dir() => Err(io::Error::other("it is a folder, not a file")),
        _ => Err(io::Error::other("it is a pipe or a device, not a file")),
    }
}

/// Replaces a file's content atomically, keeping its mode and any symlink to it.
pub fn replace(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let permissions = match open(path, OpenOptions::new().write(true)) {
        Ok(existing) => Some(existing.metadata()?.permissions()),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    let (draft, mut file) = create_draft(follow_links(path))?;
    if let Some(permissions) = permissions {
        file.set_permissions(permissions)?;
    }
    fill(&mut file)?;
    draft.replace_target()
}

fn create_draft(target: PathBuf) -> io::Result<(Draft, File)> {
    fs::create_dir_all(target.parent().unwrap_or(&target))?;
    Draft::create(target)
}

fn follow_links(path: &Path) -> PathBuf {
    let next = |path: &PathBuf| Some(path.parent()?.join(path.read_link().ok()?));
    let chain = std::iter::successors(Some(path.to_owned()), next);
    chain.take(MAX_LINKS).last().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(content: &str, old: &str, new: &str) -> String {
        let request = Edit { old_text: old.into(), new_text: new.into(), ..Edit::default() };
        String::from_utf8(substitute(content.as_bytes(), &request).unwrap().0).unwrap()
    }

    #[test]
    fn a_file_keeps_its_line_endings_and_its_byte_order_mark() {
        assert_eq!(edited("\u{feff}a\r\nb\r\n", "a\nb", "x\ny"), "\u{feff}x\r\ny\r\n");
        assert_eq!(edited("a\r\nb\r\n", "a", "x\ny"), "x\r\ny\r\nb\r\n");
        assert_eq!(edited("a\nb\r\nc\n", "a\nb", "x\ny"), "x\ny\r\nc\n");
        assert_eq!(edited("a\nb\r\nc\n", "b\nc", "x\ny"), "a\nx\r\ny\n");
    }
}
