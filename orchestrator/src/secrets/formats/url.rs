//! Finds the password in `scheme://user:password@host`.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::super::examples;
use super::super::mask::{Findings, Found};
use super::MAX_TOKEN_BYTES;

const LABEL: &str = "url-password";
const MAX_USER_BYTES: usize = 128;

static SCHEME_END: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("://").expect("the pattern is valid"));

/// Finds the passwords that start at or after `from`.
pub fn find(bytes: &[u8], from: usize, findings: &mut Findings) {
    for scheme in SCHEME_END.find_iter(bytes) {
        let rest = &bytes[scheme.end()..];
        let is_name = |byte: &&u8| **byte != b':' && is_authority(byte);
        let user = &rest[..rest.iter().take(MAX_USER_BYTES).take_while(is_name).count()];
        let start = scheme.end() + user.len() + 1;
        if rest.get(user.len()) != Some(&b':') || start < from {
            continue;
        }
        let rest = &bytes[start..];
        let run = rest.iter().take(MAX_TOKEN_BYTES).take_while(|byte| is_authority(byte)).count();
        if run == rest.len() && run < MAX_TOKEN_BYTES {
            findings.undecided_from(start);
            // Another reader may resume the stream from this offset, and needs to see the scheme.
            findings.hold_from(scheme.start().max(from));
        }
        // A password may have an `@` of its own.
        if let Some(length) = rest[..run].iter().rposition(|byte| *byte == b'@')
            && !examples::is_example_password(user, &rest[..length])
        {
            findings.keys.push(Found { start, range: start..start + length, label: LABEL });
        }
    }
}

/// Quotes, commas and brackets more often end an address than belong to one.
fn is_authority(byte: &u8) -> bool {
    byte.is_ascii_graphic() && !br#"/?#\"'`,<>[]|"#.contains(byte)
}

#[cfg(test)]
mod tests {
    use crate::secrets::mask::tests::{masked, outline};

    #[test]
    fn a_password_in_an_address_is_hidden() {
        for password in ["hunter2", "Zq91x%2Fk7", "p@ss:w0rd!", "correct-horse", "a$b9Xk2"] {
            for address in ["origin\thttps://u:#@host/a.git (fetch)", "'redis://:#@db:6379'"] {
                let once = masked(&[], &address.replace('#', password));
                assert_eq!(outline(&once), address);
                assert_eq!(masked(&[], &once), once);
            }
        }
    }

    #[test]
    fn variables_and_common_examples_are_not_masked() {
        for text in [
            "https://user:password@host",
            "https://user:${TOKEN}@host https://user:$TOKEN@host https://u:{secret.value}@host",
            "https://%s:%s@host https://u:%(word)s@host https://u:<your password>@host",
            "postgres://postgres:postgres@localhost amqp://shop:shop@broker",
            "mysql://root:my-secret-pw@db mysql://root:example@db mysql://app:DB_PASS@db",
            "https://u:********@host https://u:xxxxxx@host https://u:@host",
            "http://localhost:8080/@me http://host:80,me@mail.test ssh://git@host:22/a",
        ] {
            assert_eq!(masked(&[], text), text);
        }
    }
}
