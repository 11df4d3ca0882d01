//! Writes one file's change in git's patch format. GNU patch reads it too, except for binary files.

use std::io::{self, Write};
use std::ops::Range;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use imara_diff::{Algorithm, Diff, Hunk, InternedInput, Token};
use sha1::{Digest, Sha1};

const CONTEXT_LINES: u32 = 3;
/// Git calls a file binary if this much of it has a NUL.
const SNIFFED_BYTES: usize = 8000;
const BYTES_PER_BINARY_LINE: usize = 52;
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Plain = 0o100644,
    Executable = 0o100755,
    Link = 0o120000,
}

/// One version of a file.
#[derive(Debug, PartialEq)]
pub struct Side {
    pub mode: Mode,
    pub data: Vec<u8>,
}

pub fn of_file(path: &[u8], before: Option<&Side>, after: Option<&Side>) -> io::Result<Vec<u8>> {
    let mut out = Vec::new();
    match (before, after) {
        _ if before == after => {}
        // The format cannot change a file's type in place.
        (Some(old), Some(new)) if (old.mode == Mode::Link) != (new.mode == Mode::Link) => {
            write_file(&mut out, path, before, None)?;
            write_file(&mut out, path, None, after)?;
        }
        _ => write_file(&mut out, path, before, after)?,
    }
    Ok(out)
}

fn write_file(
    out: &mut Vec<u8>,
    path: &[u8],
    before: Option<&Side>,
    after: Option<&Side>,
) -> io::Result<()> {
    let [a, b] = ["a/", "b/"].map(|prefix| quoted(prefix, path));
    writeln!(out, "diff --git {a} {b}")?;
    let modes = [before, after].map(|side| side.map(|side| side.mode as u32));
    let mut same_mode = String::new();
    match modes {
        [Some(old), Some(new)] if old == new => same_mode = format!(" {old:o}"),
        [Some(old), Some(new)] => writeln!(out, "old mode {old:o}\nnew mode {new:o}")?,
        [Some(old), None] => writeln!(out, "deleted file mode {old:o}")?,
        [None, Some(new)] => writeln!(out, "new file mode {new:o}")?,
        [None, None] => {}
    }
    let [old, new] = [before, after].map(|side| side.map(|side| &side.data[..]));
    if old == new {
        return Ok(());
    }
    writeln!(out, "index {}..{}{same_mode}", blob_id(old), blob_id(new))?;
    let [old, new] = [old, new].map(Option::unwrap_or_default);
    if is_binary(old) || is_binary(new) {
        writeln!(out, "GIT binary patch")?;
        write_literal(out, new)?;
        write_literal(out, old)?;
    } else if old != new {
        writeln!(out, "--- {}", if before.is_some() { &a } else { "/dev/null" })?;
        writeln!(out, "+++ {}", if after.is_some() { &b } else { "/dev/null" })?;
        write_hunks(out, old, new)?;
    }
    Ok(())
}

/// Unlike git, this also quotes a name with a space, which GNU patch could otherwise misread.
fn quoted(prefix: &str, path: &[u8]) -> String {
    let is_special = |it: char| it.is_control() || it.is_whitespace() || "\"\\".contains(it);
    if let Ok(plain) = str::from_utf8(path)
        && !plain.contains(is_special)
    {
        return format!("{prefix}{plain}");
    }
    let escape = |byte: &u8| match *byte {
        b'"' | b'\\' => format!("\\{}", *byte as char),
        b' '..=b'~' => (*byte as char).into(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{prefix}{}\"", String::from_iter(path.iter().map(escape)))
}

fn blob_id(data: Option<&[u8]>) -> String {
    let Some(data) = data else { return "0".repeat(40) };
    let header = format!("blob {}\0", data.len());
    hex::encode(Sha1::new().chain_update(header).chain_update(data).finalize())
}

fn is_binary(data: &[u8]) -> bool {
    data[..data.len().min(SNIFFED_BYTES)].contains(&0)
}

/// Compressed, in base 85. Each line begins with a letter that gives its length.
fn write_literal(out: &mut Vec<u8>, data: &[u8]) -> io::Result<()> {
    writeln!(out, "literal {}", data.len())?;
    let mut compressed = ZlibEncoder::new(Vec::new(), Compression::fast());
    compressed.write_all(data)?;
    for line in compressed.finish()?.chunks(BYTES_PER_BINARY_LINE) {
        out.push(BASE85[9 + line.len()]);
        for group in line.chunks(4) {
            let mut padded = [0; 4];
            padded[..group.len()].copy_from_slice(group);
            let number = u32::from_be_bytes(padded);
            out.extend(
                [4, 3, 2, 1, 0].map(|place| BASE85[(number / 85u32.pow(place) % 85) as usize]),
            );
        }
        out.push(b'\n');
    }
    writeln!(out)
}

fn write_hunks(out: &mut Vec<u8>, old: &[u8], new: &[u8]) -> io::Result<()> {
    let mut input = InternedInput::<&[u8]>::default();
    input.update_before(old.split_inclusive(|byte| *byte == b'\n'));
    input.update_after(new.split_inclusive(|byte| *byte == b'\n'));
    let mut diff = Diff::compute(Algorithm::Myers, &input);
    diff.postprocess_lines(&input);
    let write_lines = |out: &mut Vec<u8>, mark: u8, side: &[Token], lines: Range<u32>| {
        for token in &side[lines.start as usize..lines.end as usize] {
            let line = input.interner[*token];
            out.push(mark);
            out.extend(line);
            if !line.ends_with(b"\n") {
                out.extend(b"\n\\ No newline at end of file\n");
            }
        }
    };

    let hunks = Vec::from_iter(diff.hunks());
    let are_close = |a: &Hunk, b: &Hunk| b.before.start - a.before.end <= 2 * CONTEXT_LINES;
    for group in hunks.chunk_by(are_close) {
        let first = &group[0];
        let last = &group[group.len() - 1];
        let leading = CONTEXT_LINES.min(first.before.start);
        let trailing = CONTEXT_LINES.min(input.before.len() as u32 - last.before.end);
        let before = first.before.start - leading..last.before.end + trailing;
        let after = first.after.start - leading..last.after.end + trailing;
        writeln!(out, "@@ -{} +{} @@", span(&before), span(&after))?;
        let mut position = before.start;
        for hunk in group {
            write_lines(out, b' ', &input.before, position..hunk.before.start);
            write_lines(out, b'-', &input.before, hunk.before.clone());
            write_lines(out, b'+', &input.after, hunk.after.clone());
            position = hunk.before.end;
        }
        write_lines(out, b' ', &input.before, position..before.end);
    }
    Ok(())
}

fn span(lines: &Range<u32>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => format!("{}", lines.start + 1),
        count => format!("{},{count}", lines.start + 1),
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::fs::{self, Permissions};
    use std::os::unix::ffi::{OsStrExt, OsStringExt};
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::path::Path;
    use std::process::Command;

    use super::*;

    const NAMES: [&[u8]; 8] =
        [b"plain", b"a b ", b"tab\t", b"new\nline", b"\"q\\", b"\xff", "é".as_bytes(), b"-x"];
    const LINES: [&[u8]; 9] =
        [b"a\n", b"b\n", b"c\n", b"\n", b"a\r\n", b"-- a\n", b"\\ x\n", b"\xe9\r", b"\0"];

    fn random_side(random: &mut fastrand::Rng, lines: &[&[u8]], like: &[u8]) -> Option<Side> {
        let mode =
            [Mode::Plain, Mode::Plain, Mode::Executable, Mode::Link].get(random.usize(..5))?;
        if *mode == Mode::Link {
            return Some(Side { mode: *mode, data: format!("to {}", random.u8(..2)).into() });
        }
        let mut data = Vec::from_iter(like.split_inclusive(|byte| *byte == b'\n'));
        for _ in 0..random.usize(..if like.is_empty() { 60 } else { 4 }) {
            let at = random.usize(..=data.len());
            if at < data.len() && random.u8(..3) == 0 {
                data.remove(at);
            } else {
                data.insert(at, lines[random.usize(..lines.len())]);
            }
        }
        Some(Side { mode: *mode, data: data.concat() })
    }

    fn write(path: &Path, side: &Side) {
        if side.mode == Mode::Link {
            return symlink(OsStr::from_bytes(&side.data), path).unwrap();
        }
        fs::write(path, &side.data).unwrap();
        fs::set_permissions(path, Permissions::from_mode(side.mode as u32 & 0o777)).unwrap();
    }

    fn read(path: &Path) -> Option<Side> {
        let metadata = path.symlink_metadata().ok()?;
        if metadata.is_symlink() {
            let data = path.read_link().unwrap().into_os_string().into_vec();
            return Some(Side { mode: Mode::Link, data });
        }
        let is_executable = metadata.permissions().mode() & 0o100 != 0;
        let mode = if is_executable { Mode::Executable } else { Mode::Plain };
        Some(Side { mode, data: fs::read(path).unwrap() })
    }

    #[test]
    fn git_and_patch_turn_each_old_file_into_the_new_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for (command, lines) in [("git apply", &LINES[..]), ("patch -p1 -F0 <", &LINES[..8])] {
            let folder = tempfile::tempdir().unwrap();
            let mut patch = Vec::new();
            let mut expected = Vec::new();
            for number in 0..800 {
                let name = [number.to_string().as_bytes(), NAMES[number % NAMES.len()]].concat();
                let path = folder.path().join(OsStr::from_bytes(&name));
                let lines = &lines[..random.usize(1..=lines.len())];
                let before = random_side(&mut random, lines, b"");
                let like = before.as_ref().map_or(&[][..], |side| &side.data);
                let after = random_side(&mut random, lines, like);
                before.iter().for_each(|side| write(&path, side));
                patch.extend(of_file(&name, before.as_ref(), after.as_ref()).unwrap());
                expected.push((path, after));
            }
            fs::write(folder.path().join("patch"), patch).unwrap();
            let mut shell = Command::new("sh");
            shell.args(["-c", &format!("{command} patch")]).current_dir(&folder);
            let output = shell.env("GIT_CONFIG_GLOBAL", "/dev/null").output().unwrap();
            assert!(output.status.success(), "{command}: {output:?}");
            for (path, after) in expected {
                assert_eq!(read(&path), after, "{command}: {path:?}");
            }
        }
    }
}
