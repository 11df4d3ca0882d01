//! Fuzzes uploaded skills. The input is a zip if it starts with `P`, files to be zipped if with `F`,
//! a name, description and instructions if with `N`, and otherwise a `SKILL.md`. It checks that:
//!
//! - No path leads out of the folder, and the tar holds the same plain files as the zip.
//! - A name is an id, a description is one line, and an error is on a line that exists.
//! - The kind of line ending does not affect the result.
//! - A skill that is rebuilt from its name, description and instructions is the same.

#![no_main]

extern crate berth_fuzz as berth_api;
extern crate berth_fuzz as berth_shared;

#[allow(dead_code)]
#[path = "../../../orchestrator/src/skills"]
mod skills {
    pub mod archive;
    pub mod bundle;
    pub mod manifest;
}

use std::io::{Cursor, Read, Write};
use std::path::{Component, Path};

use libfuzzer_sys::fuzz_target;
use skills::archive::{Folder, unzip};
use skills::bundle::{Bundle, BundleError};
use skills::manifest::{Manifest, ManifestError};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

fuzz_target!(|input: &[u8]| match input {
    [b'P', ..] => check_zip(input),
    [b'F', files @ ..] => check_zip(&zip(&String::from_utf8_lossy(files)).unwrap_or_default()),
    [b'N', parts @ ..] => {
        if let [name, description, instructions] =
            Vec::from_iter(String::from_utf8_lossy(parts).splitn(3, '~'))[..]
        {
            check_parts(name, description, instructions);
        }
    }
    _ => check_manifest(input),
});

/// From `NAME=CONTENT~NAME=CONTENT`, so that the checksums are right.
fn zip(files: &str) -> Option<Vec<u8>> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    for file in files.split('~') {
        let (name, content) = file.split_once('=').unwrap_or((file, ""));
        let mode = if content.starts_with("#!") { 0o777 } else { 0o600 };
        writer.start_file(name, stored.unix_permissions(mode)).ok()?;
        writer.write_all(content.as_bytes()).ok()?;
    }
    Some(writer.finish().ok()?.into_inner())
}

fn check_zip(bytes: &[u8]) {
    let Ok(folder) = unzip(bytes) else { return };
    for path in folder.files.keys() {
        let mut parts = Path::new(path).components();
        assert!(parts.all(|part| matches!(part, Component::Normal(_))), "{path:?}");
        assert!(path.split('/').all(|part| (1..=255).contains(&part.len())), "{path:?}");
        assert!(!path.contains(|c: char| c.is_control() || c == '\\'), "{path:?}");
        let mut above = Path::new(path).ancestors().skip(1);
        assert!(!above.any(|above| folder.files.contains_key(above.to_str().unwrap())), "{path:?}");
    }
    match Bundle::from_zip(bytes) {
        Ok(bundle) => {
            check_tar(&bundle.tar, &folder);
            check_bundle(&bundle);
        }
        Err(problem) => assert!(!matches!(problem, BundleError::Repack(_)), "{problem}"),
    }
}

fn check_tar(tar: &[u8], folder: &Folder) {
    let mut archive = tar::Archive::new(tar);
    let found = archive.entries().unwrap().map(|entry| {
        let (mut entry, mut data) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut data).unwrap();
        assert!(entry.header().entry_type().is_file());
        (entry.path_bytes().into_owned(), entry.header().mode().unwrap(), data)
    });
    let expected = folder.files.iter().map(|(path, file)| {
        (
            path.clone().into_bytes(),
            if file.is_executable { 0o755 } else { 0o644 },
            file.data.clone(),
        )
    });
    assert_eq!(Vec::from_iter(found), Vec::from_iter(expected));
}

fn check_manifest(bytes: &[u8]) {
    let found = read(bytes);
    if let Ok(text) = str::from_utf8(bytes)
        && !text.contains('\r')
    {
        assert_eq!(found, read(text.replace('\n', "\r\n").as_bytes()));
    }
    match found {
        Ok([name, description, instructions]) => {
            let bundle = Bundle::from_parts(&name, &description, &instructions).unwrap();
            assert_eq!(parts(&bundle), [&name, &description, &instructions]);
            check_bundle(&bundle);
        }
        Err(error) => {
            let lines = bytes.split(|byte| b"\r\n".contains(byte)).count();
            assert!((1..=lines).contains(&error.line), "{error}");
        }
    }
}

fn read(bytes: &[u8]) -> Result<[String; 3], ManifestError> {
    let manifest = Manifest::parse(bytes)?;
    Ok([manifest.name(Some("folder"))?, manifest.description()?, manifest.instructions])
}

/// Checks that no part's text ends up in another part.
fn check_parts(name: &str, description: &str, instructions: &str) {
    let Ok(bundle) = Bundle::from_parts(name, description, instructions) else { return };
    let visible = |text: &str| text.replace(|c: char| c.is_whitespace() || c.is_control(), "");
    assert_eq!(visible(&bundle.description), visible(description));
    assert_eq!(visible(&bundle.contents.instructions), visible(instructions));
    check_bundle(&bundle);
}

fn check_bundle(bundle: &Bundle) {
    let [name, description, instructions] = parts(bundle);
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    assert!((1..=64).contains(&name.len()) && name.bytes().all(is_plain), "{name:?}");
    assert!(!description.is_empty() && !description.contains(char::is_control), "{description:?}");
    assert!(!instructions.contains('\0'));
    let again = Bundle::from_parts(name, description, instructions).unwrap();
    assert_eq!(parts(&again), parts(bundle));
}

fn parts(bundle: &Bundle) -> [&str; 3] {
    [&bundle.name, &bundle.description, &bundle.contents.instructions]
}
