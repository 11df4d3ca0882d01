//! Files and folders of any size, in and out.

use std::fs::{self, OpenOptions};
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::path::{Component, Path};

use berth_wire::MAX_PAYLOAD;
use berth_wire::message::{Fault, Transfer};
use tar::{Archive, Builder, EntryType};
use walkdir::WalkDir;

use super::{At, content};

pub fn upload(transfer: &Transfer, mut input: impl BufRead) -> Result<(), Fault> {
    let path = Path::new(&transfer.path);
    if transfer.archive {
        fs::create_dir_all(path).at(path)?;
        unpack(&mut input, path)?;
        // Archives are padded past their end.
        return io::copy(&mut input, &mut io::sink()).map(drop).at(path);
    }
    let copy = |file: &mut fs::File| loop {
        let bytes = input.fill_buf()?;
        if bytes.is_empty() {
            return Ok(());
        }
        let count = file.write(bytes)?;
        input.consume(count);
    };
    content::replace(path, copy).at(path)
}

fn unpack(input: &mut impl BufRead, folder: &Path) -> Result<(), Fault> {
    if input.fill_buf().at(folder)?.starts_with(b"\x1F\x8B") {
        return Err(Fault::invalid("data", "the archive is compressed; send a plain tar"));
    }
    let damaged = |error| Fault::invalid("data", format!("it is not a whole tar archive: {error}"));
    let mut archive = Archive::new(input);
    // A folder's mode may forbid filling it, so folders are finished last.
    let mut folders = Vec::new();
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let name = entry.path().map_err(damaged)?.into_owned();
        if name.components().any(|part| part == Component::ParentDir) {
            let problem = format!("the archive's entry {} leads out of the folder", name.display());
            return Err(Fault::invalid("data", problem));
        }
        if entry.header().entry_type() == EntryType::Directory {
            folders.push((name, entry));
        } else {
            match entry.unpack_in(folder).map_err(root_cause) {
                // Errors from the system have a kind. The tar crate's own do not.
                Err(error) if error.kind() == io::ErrorKind::Other => return Err(damaged(error)),
                unpacked => unpacked.at(folder.join(name))?,
            };
        }
    }
    folders.sort_by(|(a, _), (b, _)| b.cmp(a));
    for (name, mut entry) in folders {
        entry.unpack_in(folder).map_err(root_cause).at(folder.join(name))?;
    }
    Ok(())
}

/// The tar crate's outer errors say only that it failed.
fn root_cause(error: io::Error) -> io::Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
    io::Error::new(error.kind(), causes.last().map(ToString::to_string).unwrap_or_default())
}

pub fn download(transfer: &Transfer, mut output: impl Write) -> Result<(), Fault> {
    let path = Path::new(&transfer.path);
    if transfer.archive {
        return pack(path, BufWriter::with_capacity(MAX_PAYLOAD, output));
    }
    if path.is_dir() {
        let problem =
            format!("{} is a folder, so it can only be sent as an archive", transfer.path);
        return Err(Fault::invalid("archive", problem));
    }
    let mut file = content::open(path, OpenOptions::new().read(true)).at(path)?;
    let mut buffer = vec![0; MAX_PAYLOAD];
    loop {
        match file.read(&mut buffer).at(path)? {
            0 => return Ok(()),
            count => output.write_all(&buffer[..count]).at(path)?,
        }
    }
}

fn pack(path: &Path, output: impl Write) -> Result<(), Fault> {
    let root = path.canonicalize().at(path)?;
    let top = Path::new(path.file_name().or(root.file_name()).unwrap_or(".".as_ref()));
    let mut archive = Builder::new(output);
    archive.follow_symlinks(false);
    for entry in WalkDir::new(&root).sort_by_file_name() {
        let entry = entry.map_err(|error| {
            let at = error.path().unwrap_or(path).to_owned();
            Fault::io(at.display(), &error.into())
        })?;
        let name: std::path::PathBuf =
            top.iter().chain(entry.path().iter().skip(root.iter().count())).collect();
        let kind = entry.file_type();
        if kind.is_file() {
            append_file(&mut archive, entry.path(), &name).at(entry.path())?;
        } else if kind.is_dir() || kind.is_symlink() {
            archive.append_path_with_name(entry.path(), name).at(entry.path())?;
        }
    }
    archive.into_inner().and_then(|mut output| output.flush()).at(path)
}

/// Sends exactly the size in the header, or a log that is being written would corrupt the archive.
fn append_file(archive: &mut Builder<impl Write>, path: &Path, name: &Path) -> io::Result<()> {
    let file = content::open(path, OpenOptions::new().read(true))?;
    let metadata = file.metadata()?;
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&metadata);
    archive.append_data(&mut header, name, file.chain(io::repeat(0)).take(metadata.len()))
}
