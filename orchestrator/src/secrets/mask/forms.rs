//! The ways in which ordinary programs print a value: whole or a line at a time, and quoted for JSON,
//! Python, a shell or a URL.

use std::collections::BTreeSet;

/// The same as the minimum length of a secret's value.
const MIN_LINE_BYTES: usize = 8;
/// A longer value of several lines is quoted only a line at a time, which keeps a mask quick to build.
const MAX_QUOTED_BYTES: usize = 1 << 10;

const JSON: &str = "\\\"\n\r\t";
/// Python's `repr` escapes `'` only in a text that has both kinds of quote.
const REPRS: [&str; 2] = ["\\\n\r\t", "\\'\n\r\t"];
/// Between double quotes, and by `printf %q`.
const SHELL: [&str; 2] = ["\\\"$`", " !\"$&'()*,;<>?[\\]^`{|}"];

pub fn of(value: &str) -> BTreeSet<String> {
    let unix = value.replace("\r\n", "\n");
    let mut forms =
        BTreeSet::from([value.into(), escaped(value, JSON), unix.replace('\n', "\r\n"), unix]);
    let has_lines = value.contains('\n');
    if !has_lines || value.len() <= MAX_QUOTED_BYTES {
        forms.extend(quoted(value));
        for kept in ["", "/", "!'()*"] {
            let encoded = percent_encoded(value, kept);
            forms.extend([encoded.replace("%20", "+"), encoded]);
        }
    }
    for line in value.lines().map(str::trim).filter(|line| has_lines && is_substantial(line)) {
        forms.insert(line.into());
        forms.extend(quoted(line));
    }
    forms
}

/// PEM armour and section headings are not secret: they are the same in every file of their kind.
fn is_substantial(line: &str) -> bool {
    let is_heading =
        line.ends_with([':', '{', '[']) || line.starts_with('[') && line.ends_with(']');
    line.len() >= MIN_LINE_BYTES && !is_heading && !line.starts_with("-----")
}

fn quoted(text: &str) -> BTreeSet<String> {
    if text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=-_.".contains(&byte)) {
        return BTreeSet::new();
    }
    let in_strings = |text: &str| [JSON, REPRS[0], REPRS[1]].map(|marks| escaped(text, marks));
    let mut once = BTreeSet::from(in_strings(text));
    once.extend(SHELL.map(|marks| escaped(text, marks)));
    once.extend([r"'\''", r#"'"'"'"#].map(|quote| text.replace('\'', quote)));
    once.insert(ascii_json(text));
    // A cell's value is the `repr` of text that may already be quoted.
    let twice = Vec::from_iter(once.iter().flat_map(|form| in_strings(form)));
    once.extend(twice);
    once
}

/// With a backslash before each of `marks`.
fn escaped(text: &str, marks: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            _ if !marks.contains(character) => escaped.push(character),
            '\n' | '\r' | '\t' => escaped.extend(character.escape_default()),
            _ => escaped.extend(['\\', character]),
        }
    }
    escaped
}

/// As Python's `json.dumps` writes it.
fn ascii_json(text: &str) -> String {
    let unit = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    escaped(text, JSON).encode_utf16().map(unit).collect()
}

fn percent_encoded(text: &str, kept: &str) -> String {
    let mut encoded = String::with_capacity(text.len());
    for byte in text.bytes() {
        if byte.is_ascii_alphanumeric()
            || b"-_.~".contains(&byte)
            || kept.contains(char::from(byte))
        {
            encoded.push(byte.into());
        } else {
            encoded += &format!("%{byte:02X}");
        }
    }
    encoded
}

#[cfg(test)]
mod tests {
    use crate::secrets::mask::tests::{masked, outline};

    #[test]
    fn a_value_is_hidden_however_it_is_quoted() {
        let values = [r#"p@ss"w\ord/Zq91+x"#, r#"it's $5 "é" now"#];
        for shown in [
            r#"p@ss"w\\ord/Zq91+x"#,
            r#"p@ss\"w\\ord/Zq91+x"#,
            r#"p@ss\\"w\\\\ord/Zq91+x"#,
            "p%40ss%22w%5Cord/Zq91%2Bx",
            "p%40ss%22w%5Cord%2FZq91%2Bx",
            r#"it\'s $5 "é" now"#,
            r#"it's \$5 \"é\" now"#,
            r#"it'\''s $5 "é" now"#,
            r#"it'"'"'s $5 "é" now"#,
            r#"it\'s\ \$5\ \"é\"\ now"#,
            r#"it's $5 \"\u00e9\" now"#,
            "it%27s+%245+%22%C3%A9%22+now",
        ] {
            assert_eq!(outline(&masked(&values, &format!("<{shown}>"))), "<#>");
        }
    }

    #[test]
    fn each_substantial_line_of_a_value_is_hidden_alone() {
        let value = "[default]\n  pin=\\4711\n}\n-----END CERTIFICATE-----";
        let shown =
            masked(&[value], r"[default] 2:pin=\4711 'pin=\\4711' } -----END CERTIFICATE-----");
        assert_eq!(outline(&shown), "[default] 2:# '#' } -----END CERTIFICATE-----");
    }
}
