//! Checks that private keys are masked in the ways that programs show them, and other base64 is not.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::secrets::Flow;
use crate::secrets::mask::tests::{mask, masked, outline};

fn random(length: usize, seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u8(..)).collect()
}

fn wrapped(bytes: &[u8], width: usize) -> Vec<String> {
    let text = BASE64_STANDARD.encode(bytes);
    text.as_bytes().chunks(width).map(|line| String::from_utf8_lossy(line).into()).collect()
}

fn armoured(name: &str, body: Vec<String>) -> Vec<String> {
    [vec![format!("-----BEGIN {name}-----")], body, vec![format!("-----END {name}-----")]].concat()
}

/// Keys whose last lines have many different lengths.
fn keys() -> impl Iterator<Item = Vec<String>> {
    (0..24).flat_map(|seed| {
        let bytes = random(423 + 2 * seed as usize, seed);
        let kinds = [("RSA PRIVATE KEY", 64), ("OPENSSH PRIVATE KEY", 70)];
        let keys = kinds.map(|(name, width)| armoured(name, wrapped(&bytes, width)));
        keys.into_iter().filter(|key| key[key.len() - 2].len() >= 4)
    })
}

/// How diffs, `grep`, `cat -n`, `cat -A`, Python and YAML show a line `@` with the number `N`.
const VIEWS: [&str; 13] = [
    "@\n",
    "-@\n",
    "+@\n",
    "> @\n",
    "\x1b[32m+\x1b[m\x1b[32m@\x1b[m\n",
    "N:@\n",
    "/workspace/keys/id_rsa:N:@\n",
    "key.pem:@\n",
    "     N\t@\r\n",
    "@^M$\n",
    r"'@\n', ",
    r"     N\t@\n",
    "    @\n",
];

fn show(view: &str, lines: &[String]) -> String {
    let line = |(line, n): (&String, u32)| view.replace('N', &n.to_string()).replace('@', line);
    lines.iter().zip(1..).map(line).collect()
}

fn assert_hidden(view: &str, lines: &[String]) {
    let alone = |line: &String| if line.starts_with('-') { line.clone() } else { "#".into() };
    let once = masked(&[], &show(view, lines));
    assert_eq!(outline(&once), show(view, &Vec::from_iter(lines.iter().map(alone))), "{lines:?}");
    assert_eq!(masked(&[], &once), once);
}

#[test]
fn any_part_of_a_key_is_hidden_whatever_is_around_its_lines() {
    for key in keys() {
        let tail = &key[key.len() - 3..];
        for view in VIEWS {
            for lines in [&key[..], &key[..3], &key[2..4], &key[3..4], tail] {
                assert_hidden(view, lines);
            }
        }
        for view in ["@ ", "@\n\n", "'@', ", "web | line N is @\n"] {
            assert_hidden(view, &key);
            assert_hidden(view, tail);
        }
    }
    let key = armoured("PRIVATE KEY", wrapped(&random(70, 1), 64));
    assert_hidden("@\n", &key[2..]);
    let hash = blake3::hash(b"").to_hex();
    assert_eq!(outline(&masked(&[], &format!("{hash}\n{}", key[1]))), format!("{hash}\n#"));
}

#[test]
fn certificates_hashes_and_ordinary_base64_are_not_masked() {
    let certificate = armoured("CERTIFICATE", wrapped(&random(900, 1), 64));
    let prose = "Grüße: the quick brown fox jumps over the lazy dog.\n".repeat(9);
    let hash = BASE64_STANDARD.encode(random(48, 2));
    for lines in [
        &certificate[..],
        &certificate[..4],
        &certificate[9..],
        &armoured("SSH SIGNATURE", wrapped(&random(300, 3), 70)),
        &wrapped(&random(57 * 3 + 48, 4), 76),
        &wrapped(&random(9_000, 5), 64),
        &wrapped(prose.as_bytes(), 64),
        &wrapped(prose.as_bytes(), 70),
        &wrapped(&random(64, 6), 100),
        &[blake3::hash(b"").to_hex().to_string()],
        &[format!("sha384-{hash}"), format!(r#""etag": "{hash}","#)],
        &["AbstractSingletonProxyFactoryBeanConfigurationPropertiesResolver".into()],
    ] {
        for view in VIEWS {
            let text = show(view, lines);
            assert_eq!(masked(&[], &text), text);
        }
    }
}

#[test]
fn a_line_that_was_hidden_for_lack_of_its_armour_is_restored() {
    let certificate = armoured("CERTIFICATE", wrapped(&random(300, 1), 64));
    let shown = masked(&[], &certificate[2]);
    assert_eq!(outline(&shown), "#");
    assert_eq!(
        mask(&[]).restore(&[&shown], &certificate.join("\n")),
        Ok(vec![certificate[2].clone()])
    );
}

#[test]
fn a_stream_shows_at_most_the_start_of_a_line_that_has_no_armour_before_it() {
    let (mask, mut sizes) = (mask(&[]), fastrand::Rng::with_seed(1));
    let certificate = armoured("CERTIFICATE", wrapped(&random(300, 1), 64));
    let others = [certificate, wrapped(&random(57 * 3 + 48, 2), 76)].concat();
    for (key, view) in keys().zip(VIEWS.iter().cycle()) {
        for (lines, most_shown) in [(&key[..], 0), (&key[2..5], 16), (&key[5..], 16)] {
            let text = show(view, &others) + "and\nthen\n" + &show(view, lines);
            let (mut flow, mut streamed, mut whole) = (Flow::default(), Vec::new(), text.clone());
            for piece in text.as_bytes().chunks(sizes.usize(1..90)) {
                streamed.extend(flow.push(&mask, piece));
            }
            streamed.extend(flow.finish(&mask));
            mask.stars(&mut whole);
            let differing = whole.bytes().zip(&streamed).filter(|(one, other)| one != *other);
            assert!(differing.count() <= most_shown, "{}", String::from_utf8_lossy(&streamed));
            assert_eq!(streamed.len(), whole.len());
        }
    }
}

#[test]
fn a_stream_of_base64_is_not_held_back_for_ever() {
    for header in ["", "-----BEGIN X509 CRL-----\n", "-----BEGIN PRIVATE KEY-----\n"] {
        let (mask, mut flow) = (mask(&[]), Flow::default());
        let text = header.to_owned() + &wrapped(&random(90_000, 1), 64).join("\n");
        for piece in text.as_bytes().chunks(4_000) {
            flow.push(&mask, piece);
            assert!(flow.held() <= super::MAX_BLOCK_BYTES);
        }
    }
}
