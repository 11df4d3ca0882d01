//! Checks that `SKILL.md` is read leniently, and that every error points at the right line.

use super::*;

const CLEAN: &str =
    "---\nname: café-menu\ndescription: Prices a menu\n---\n\n# Steps\n\n\tAdd é.\n";

fn read(bytes: impl AsRef<[u8]>) -> Result<[String; 3], ManifestError> {
    let manifest = Manifest::parse(bytes.as_ref())?;
    Ok([manifest.name(None)?, manifest.description()?, manifest.instructions])
}

fn clean() -> String {
    CLEAN.replace("café", "cafe")
}

#[test]
fn encoding_line_endings_and_spacing_do_not_change_the_skill() {
    let text = clean();
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let saved: [Vec<u8>; 12] = [
        text.clone().into(),
        marked.clone().into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        text.replace('\n', "\r").into(),
        text.trim_end().into(),
        format!("\n \n{text}\n\n").into(),
        text.replace("---\n", "--- \t\n").into(),
        text.replace(": ", ":\t").into(),
        text.replace(": ", ":").into(),
        text.replace("name: cafe-menu", "# A note\n\n\"Name\" : Cafe Menu # its id").into(),
        text.replace("\nname", "\n  name").replace("\ndesc", "\n  desc").into(),
    ];
    for bytes in saved {
        let expected = ["cafe-menu", "Prices a menu", "# Steps\n\n\tAdd é."];
        assert_eq!(read(&bytes).unwrap(), expected, "{:?}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn a_description_keeps_every_word() {
    for (typed, meant) in [
        ("Use when: sums are due", "Use when: sums are due"),
        ("Fixes bug #12 in C#", "Fixes bug #12 in C#"),
        ("#1 choice", "#1 choice"),
        ("[beta] *Fast* {x} @me `y`", "[beta] *Fast* {x} @me `y`"),
        ("One\n  two: three\n\tfour\n# a note", "One two: three four"),
        ("See\nhttps://example.com for more", "See https://example.com for more"),
        ("\n  On the next line", "On the next line"),
        (r#""Say \"hi\"\n\u00e9\0" # a note"#, "Say \"hi\" é"),
        ("'It''s\nwrapped'", "It's wrapped"),
        (">-\n  One: two\n\n  # three\n  ---\n", "One: two # three ---"),
        ("|\n\tOne\n\t\ttwo", "One two"),
        ("|2\n  One", "One"),
        ("\"One\u{7f}two\u{80}\"", "One two"),
        ("\"One\u{1b}two\u{c}\"", "One two"),
        (">\n  \u{99}One\n  two", "One two"),
    ] {
        let others =
            "argument-hint: [a] [b]\nmetadata:\n\tname: other\nallowed-tools:\n- Bash(git:*)";
        let text = format!("---\nname: a\ndescription: {typed}\n{others}\n---\nBody\n---\nEnd");
        assert_eq!(read(&text).unwrap(), ["a", meant, "Body\n---\nEnd"], "{typed}");
    }
}

#[test]
fn a_name_is_kept_if_it_is_an_id_and_is_otherwise_made_one() {
    for (typed, id) in [
        ("Zoho_books", "Zoho_books"),
        ("Customer.io Tools", "customer-io-tools"),
        ("'../a'", "a"),
        ("", "folder"),
    ] {
        let manifest = Manifest::parse(format!("---\nname: {typed}\n---").as_bytes()).unwrap();
        assert_eq!(manifest.name(Some("folder")).unwrap(), id);
    }
}

#[test]
fn an_error_names_its_line() {
    let text = clean();
    let cases: [(Vec<u8>, usize, &str); 14] = [
        (Vec::new(), 1, "expected `---`"),
        ("\n# Title\n".into(), 2, "expected `---`"),
        ("\n---\nname: a\ndescription: b\n".into(), 2, "never closed"),
        ("---\n\nJust words\n---".into(), 3, "expected a field"),
        ("---\ndescription: b\n---".into(), 1, "no name"),
        ("---\nname: a\n---".into(), 1, "no description"),
        ("---\nname: a\ndescription:\n---".into(), 3, "is empty"),
        ("---\nname: a\n  description: b\n---".into(), 2, "same column"),
        ("---\nname: a\ndescription: b\nname: c\n---".into(), 4, "set twice"),
        ("---\nname: a\ndescription: 'One\n  it's'\n---".into(), 4, "not valid YAML"),
        (CLEAN.into(), 2, "\"café-menu\""),
        (text.replace("Prices", &"x".repeat(4_090)).into(), 3, "4097 characters"),
        (text.chars().map(|c| c as u8).collect(), 8, "save the file as UTF-8"),
        (text.encode_utf16().flat_map(u16::to_le_bytes).collect(), 1, "save the file as UTF-8"),
    ];
    for (bytes, line, problem) in cases {
        let found = read(bytes).unwrap_err();
        assert!(
            found.line == line && found.to_string().contains(problem),
            "{found}, not {problem}"
        );
    }
}

#[test]
fn any_text_gives_a_usable_skill_or_an_error_on_an_existing_line() {
    let pieces = [
        "\n",
        "\n",
        "\r",
        " ",
        "\t",
        "\u{a0}",
        "é",
        "a",
        "'",
        "\"",
        "\\",
        ">",
        "|",
        ":",
        "#",
        "[",
        "---",
        "\nname: ",
        "\ndescription: ",
    ];
    let (mut random, mut loaded) = (fastrand::Rng::with_seed(7), 0);
    for _ in 0..5_000 {
        let mut noise = || {
            String::from_iter((0..random.usize(..5)).map(|_| pieces[random.usize(..pieces.len())]))
        };
        let text = format!("---\n{}name: {}a\ndescription: {}\n---", noise(), noise(), noise());
        match read(&text) {
            Ok([name, description, _]) => {
                assert!(ClientId::parse("name", &name).is_ok(), "{text:?}");
                assert!(
                    !description.is_empty() && !description.contains(char::is_control),
                    "{text:?}"
                );
                loaded += 1;
            }
            Err(found) => assert!(found.line <= text.split(['\n', '\r']).count(), "{text:?}"),
        }
    }
    assert!(loaded > 100, "{loaded}");
}
