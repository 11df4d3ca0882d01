//! Streams uploads and downloads of files and folders, of any size.

use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufWriter, Read, Write};
use std::path::Path;

use berth_archive::Report;
use berth_wire::MAX_PAYLOAD;
use berth_wire::message::{Fault, Stored, Transfer};
use sha2::{Digest, Sha256};

use super::unpack::unpack;
use super::written::Written;
use super::{At, content};

pub fn upload(transfer: &Transfer, mut input: impl BufRead) -> Result<Stored, Fault> {
    let path = Path::new(&transfer.path);
    if transfer.archive {
        return unpack(&mut input, path).map(Stored::from);
    }
    let mut hasher = Sha256::new();
    let copy = |file: &mut File| loop {
        let bytes = input.fill_buf()?;
        if bytes.is_empty() {
            return Ok(());
        }
        let count = file.write(bytes)?;
        hasher.update(&bytes[..count]);
        input.consume(count);
    };
    content::replace(path, copy).at(path)?;
    let mut written = Written::default();
    written.add(path.canonicalize().as_deref().unwrap_or(path), hex::encode(hasher.finalize()));
    Ok(written.into())
}

pub fn download(transfer: &Transfer, mut output: impl Write) -> Result<Report, Fault> {
    let path = Path::new(&transfer.path);
    if transfer.archive {
        let root = path.canonicalize().at(path)?;
        let top = Path::new(path.file_name().or(root.file_name()).unwrap_or(".".as_ref()));
        let output = BufWriter::with_capacity(MAX_PAYLOAD, output);
        if transfer.blank_unreadable {
            return berth_archive::pack_with_blanks(&root, top, output).at(path);
        }
        return berth_archive::pack(&root, top, output, |_, _| Ok(true)).at(path);
    }
    if path.is_dir() {
        let problem =
            format!("{} is a folder, so it can only be sent as an archive", transfer.path);
        return Err(Fault::invalid("archive", problem));
    }
    let mut file = content::open(path, OpenOptions::new().read(true)).at(path)?;
    let before = file.metadata().at(path)?;
    let mut buffer = vec![0; MAX_PAYLOAD];
    loop {
        match file.read(&mut buffer).at(path)? {
            0 => break,
            count => output.write_all(&buffer[..count]).at(path)?,
        }
    }
    let mut report = Report::default();
    report.check_unchanged(path, &file, &before);
    Ok(report)
}
