//! Checks that well-formed zips give the same files, and that unsafe or oversized ones are refused.

use std::io::Write;

use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::*;

fn zip_with(fill: impl FnOnce(&mut ZipWriter<Cursor<Vec<u8>>>, SimpleFileOptions)) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    fill(&mut writer, SimpleFileOptions::default().compression_level(Some(1)));
    writer.finish().unwrap().into_inner()
}

fn zip(names: &[&str], data: &[u8]) -> Vec<u8> {
    zip_with(|writer, options| {
        for name in names {
            writer.start_file(name, options).unwrap();
            writer.write_all(data).unwrap();
        }
    })
}

#[track_caller]
fn assert_refused(bytes: &[u8], problem: &str) {
    let message = unzip(bytes).map(|folder| folder.files.len()).unwrap_err().to_string();
    assert!(message.contains(problem), "{message}");
}

#[test]
fn however_a_folder_is_zipped_it_has_the_same_files() {
    for (names, folder) in [
        (&["SKILL.md", "a/é.py"][..], None),
        (&["./", "./a/é.py", "./SKILL.md", ".git/HEAD"], None),
        (&["pdf/", "pdf/SKILL.md", "pdf/a/é.py", "pdf/.DS_Store", "__MACOSX/pdf/._a"], Some("pdf")),
        (&["pdf\\SKILL.md", "pdf\\a\\", "pdf\\a\\é.py"], Some("pdf")),
        (&["skills/pdf/SKILL.md", "skills/pdf/a/é.py"], Some("pdf")),
    ] {
        let found = unzip(&zip(names, b"")).unwrap();
        assert_eq!(Vec::from_iter(found.files.keys()), ["SKILL.md", "a/é.py"]);
        assert_eq!(found.name.as_deref(), folder);
    }
}

#[test]
fn paths_and_links_cannot_escape_the_folder() {
    for name in
        ["../x", "a/../../x", "a/../x", "/x", "\\x", "..\\x", "C:\\x", "../", ".git/../../x"]
    {
        assert_refused(&zip(&["SKILL.md", name], b""), "leads out");
    }
    assert_refused(
        &zip_with(|writer, options| writer.add_symlink("a", "..", options).unwrap()),
        "is a link",
    );
}

#[test]
fn files_that_could_not_be_unpacked_are_refused() {
    assert_refused(&zip(&["a", "./a"], b""), "twice");
    assert_refused(&zip(&["a", "a/b"], b""), "both a file and a folder");
    assert_refused(&zip(&["."], b""), "no name");
    assert_refused(&zip(&["a\nb"], b""), "control character");
    assert_refused(&zip(&[&"a".repeat(256)], b""), "255 a name");
    assert_refused(&zip(&[&"a/".repeat(513)], b""), "1024 bytes a path");
    assert_refused(b"---\nname: a\n---", "is not a zip");
}

#[test]
fn an_oversized_zip_is_refused_even_if_its_declared_sizes_are_false() {
    let names = Vec::from_iter((0..=MAX_FILES).map(|number| number.to_string()));
    let many = zip_with(|writer, options| {
        let stored =
            options.compression_method(zip::CompressionMethod::Stored).compression_level(None);
        names.iter().for_each(|name| writer.start_file(name, stored).unwrap());
    });
    assert_refused(&many, "2000 files");

    let mut bomb = zip_with(|writer, options| {
        writer.start_file("0", options).unwrap();
        writer.write_all(&vec![0; 1 << 20]).unwrap();
        names[1..40].iter().for_each(|name| writer.shallow_copy_file("0", name).unwrap());
    });
    assert_refused(&bomb, "32 MiB, at \"32\"");
    for start in 0..bomb.len() - 28 {
        if bomb[start..].starts_with(b"PK\x01\x02") {
            bomb[start + 24..start + 28].copy_from_slice(&1u32.to_le_bytes());
        }
    }
    assert!(unzip(&bomb).is_err());
}

#[test]
fn a_damaged_zip_never_gives_damaged_data() {
    let whole = zip(&["a"], b"some text");
    for index in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[index] ^= 0x55;
        for file in unzip(&damaged).unwrap_or_default().files.values() {
            assert_eq!(file.data, b"some text", "byte {index}");
        }
        assert!(unzip(&whole[..index]).is_err());
    }
}
