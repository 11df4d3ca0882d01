use super::*;

fn edited(content: &[u8], old: &str, new: &str, all: bool) -> Result<Vec<u8>, EditError> {
    let mut file = TextFile::decode(content);
    file.replace(Replacement { old, new, all })?;
    Ok(file.encode())
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn a_file_keeps_its_line_ends_and_its_byte_order_mark() {
    for (content, old, new, expected) in [
        ("\u{feff}a\r\nb\r\n", "a\nb", "x\ny", "\u{feff}x\r\ny\r\n"),
        ("\u{feff}a\r\nb\r\n", "\u{feff}a\r\nb", "\u{feff}x\ny", "\u{feff}x\r\ny\r\n"),
        ("a\r\nb\r\n", "a", "x\ny", "x\r\ny\r\nb\r\n"),
        ("a\r\nb\r\n", "\nb", "", "a\r\n"),
        ("a\rb\r", "a\nb", "x\ny\nz", "x\ry\rz\r"),
        ("a\nb\r\nc\n", "a\nb", "x\ny", "x\ny\r\nc\n"),
        ("a\nb\r\nc\n", "b\nc", "x\ny", "a\nx\r\ny\n"),
        ("a\r\nb\nc\r\n", "a\nb\nc\n", "a\nb\nnew\nc\n", "a\r\nb\nnew\r\nc\r\n"),
        ("a\r\n", "a\r", "x\ny\r", "x\r\ny\r\n"),
        ("a\rb\n", "b", "", "a\r\r\n"),
    ] {
        let bytes = edited(content.as_bytes(), old, new, false).unwrap();
        assert_eq!(String::from_utf8(bytes).unwrap(), expected, "{content:?}");
    }
    let bytes = edited(&utf16("\u{feff}é\r\nb\r\n"), "é\nb", "𝄞\nc", false);
    assert_eq!(bytes, Ok(utf16("\u{feff}𝄞\r\nc\r\n")));
}

#[test]
fn line_ends_change_when_the_edit_spells_them_out() {
    for (old, new, expected) in
        [("\r\n", "\n", "a\nb\n"), ("\r", "", "a\nb\n"), ("\n", "\r\n", "a\r\nb\r\n")]
    {
        assert_eq!(edited(b"a\r\nb\n", old, new, true), Ok(expected.into()), "{old:?}");
    }
}

#[test]
fn repeats_are_counted_across_kinds_of_line_end() {
    let repeated = EditError::Repeated { count: 2, lines: vec![1, 3] };
    assert_eq!(edited(b"a\nb\ra\r\nb", "a\nb", "", false), Err(repeated));
}

#[test]
fn no_edit_leaves_a_file_in_two_encodings() {
    let latin = b"Men\xfc=Close\n";
    assert_eq!(edited(latin, "=Close", "=Quit", false), Ok(b"Men\xfc=Quit\n".into()));
    assert_eq!(edited(latin, "Close", "Schließen", false), Err(EditError::NotUtf8));
    assert_eq!(edited(latin, "Men\u{fffd}", "Menu", false), Err(EditError::NotUtf8));
    // The second byte of this Shift JIS character is a backslash.
    assert_eq!(edited(b"\x95\\ a\\b\n", "\\", "/", true), Err(EditError::NotUtf8));
    assert_eq!(edited(&utf16("one\ntwo\n"), "w", "xy", false), Err(EditError::Binary));
    assert_eq!(edited(b"\xFF\xFEa\0\n\0b", "a", "x", false), Err(EditError::BrokenUtf16));
}

#[test]
fn any_text_that_read_shows_matches_and_changes_only_itself() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut text = |parts: &[&str], most: usize| -> String {
        (0..random.usize(1..most)).map(|_| parts[random.usize(..parts.len())]).collect()
    };
    for round in 0..3000 {
        let content = text(&["a", "b", "é", "\n", "\r", "\r\n"], 16);
        let new = text(&["a", "c", "\n", ""], 6);
        let bytes = match round % 3 {
            0 => content.clone().into_bytes(),
            1 => format!("\u{feff}{content}").into_bytes(),
            _ => utf16(&format!("\u{feff}{content}")),
        };
        let shown = TextFile::decode(&bytes).shown();
        let skipped = round % shown.chars().count();
        let old: String = shown.chars().skip(skipped).take(1 + round % 5).collect();

        assert_eq!(edited(&bytes, &old, &old, true).as_ref(), Ok(&bytes), "{content:?} {old:?}");
        let after = edited(&bytes, &old, &new, true).unwrap();
        let expected = shown.replace(&old, &new);
        assert_eq!(TextFile::decode(&after).shown(), expected, "{content:?} {old:?} {new:?}");

        let mut file = TextFile::decode(&bytes);
        file.overwrite(&shown);
        assert_eq!(file.encode(), bytes, "{content:?}");
        file.overwrite(&expected);
        assert_eq!(file.shown(), expected, "{content:?}");
    }
}
