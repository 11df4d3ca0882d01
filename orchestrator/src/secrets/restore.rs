//! Turns placeholders back into secrets. They are restored only from a text that already holds the
//! secret, never from a vault, so a placeholder cannot carry a secret to a new place.

use std::collections::{HashMap, HashSet};

use berth_machine::features::placeholders;

use super::Mask;
use super::formats::pem;

/// The secrets found in some texts, by the tags of their placeholders.
#[derive(Default)]
pub struct Originals(HashMap<String, String>);

impl Originals {
    pub fn add(&mut self, mask: &Mask, text: &str) {
        let hidden = mask.hidden(text, Vec::new()).into_iter().map(|found| found.range);
        for range in hidden.chain(pem::possible_lines(text.as_bytes())) {
            let secret = &text[range];
            self.0.insert(mask.tag(secret.as_bytes()), secret.into());
        }
    }

    /// Placeholders for other secrets are left unchanged.
    pub fn restore(&self, text: &str) -> String {
        let (mut restored, mut copied) = (String::new(), 0);
        for placeholder in placeholders::find(text) {
            if let Some(secret) = self.get(&placeholder) {
                restored.extend([&text[copied..placeholder.range.start], secret]);
                copied = placeholder.range.end;
            }
        }
        restored + &text[copied..]
    }

    fn get(&self, placeholder: &placeholders::Placeholder) -> Option<&str> {
        if !placeholder.is_whole() {
            return None;
        }
        self.0.get(placeholder.tag).map(String::as_str)
    }
}

/// Why the placeholder with this text cannot be restored. The messages are written for the model.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum RestoreError {
    #[error(
        "{0} is a stand-in for a secret that this file does not hold now. It is restored only \
         from the file itself, so not once a change has taken the secret out. Have a command \
         write it from its environment variable or from where else it is, or ask the user to put \
         it back."
    )]
    NotInFile(String),
    #[error(
        "{0} is not a whole stand-in, so it cannot be turned back into its secret. Read the \
         file, and copy the stand-in exactly, with its tag and brackets."
    )]
    Incomplete(String),
    #[error(
        "the file holds both the text {0} and the secret that it stands for, so it is unclear \
         which you mean. Edit around it, or use a command."
    )]
    Ambiguous(String),
}

impl Mask {
    /// Restores the placeholders in `texts` from a file that currently holds `content`.
    pub fn restore(&self, texts: &[&str], content: &str) -> Result<Vec<String>, RestoreError> {
        let mut originals = Originals::default();
        originals.add(self, content);
        let literal: HashSet<&str> = placeholders::find(content).map(|it| it.text).collect();
        for placeholder in texts.iter().copied().flat_map(placeholders::find) {
            let error = match (originals.get(&placeholder), literal.contains(placeholder.text)) {
                (Some(_), false) | (None, true) => continue,
                (None, false) if placeholder.is_whole() => RestoreError::NotInFile,
                (None, false) => RestoreError::Incomplete,
                (Some(_), true) => RestoreError::Ambiguous,
            };
            return Err(error(placeholder.text.into()));
        }
        Ok(texts.iter().map(|text| originals.restore(text)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::super::mask::tests::{made_up, mask, masked, pem};

    const VALUES: [&str; 2] = ["postgres", "first line\nsecond \"line\""];

    #[test]
    fn a_masked_file_is_restored_byte_for_byte() {
        let json = serde_json::to_string(&[VALUES[1], &pem()]).unwrap();
        let file =
            format!("{0}{0} ghp_{1}\n{2}\n{3}{json}", VALUES[0], made_up(36, 1), VALUES[1], pem());
        for file in [file.replace('\n', "\r\n"), file] {
            let shown = masked(&VALUES, &file);
            assert!(!shown.contains("line") && !shown.contains("Qz=="), "{shown}");
            assert_eq!(mask(&VALUES).restore(&[&shown], &file), Ok(vec![file]));
        }
    }

    #[test]
    fn a_placeholder_needs_its_secret_or_its_own_text_in_the_file() {
        let (mask, placeholder) = (mask(&VALUES), masked(&VALUES, "postgres"));
        assert_eq!(mask.restore(&[&placeholder], &placeholder), Ok(vec![placeholder.clone()]));
        for file in ["", "mysql", &format!("postgres {placeholder}")] {
            assert!(mask.restore(&[&placeholder], file).is_err(), "{file}");
        }
        for copied_badly in [&placeholder[1..], &placeholder.replace(']', "0]")] {
            assert!(mask.restore(&[copied_badly], "postgres").is_err(), "{copied_badly}");
        }
        assert!(
            mask.restore(&[&placeholder], "")
                .unwrap_err()
                .to_string()
                .contains("does not hold now")
        );
    }

    #[test]
    fn a_placeholder_with_no_tag_is_refused_unless_the_file_has_that_text() {
        let mask = mask(&VALUES);
        for end in ["]", ":]", ":3fa]", ":TAG]", ":...]"] {
            let text = format!("[masked-secret:DB_PASSWORD{end}");
            assert!(
                mask.restore(&[&text], "postgres")
                    .unwrap_err()
                    .to_string()
                    .contains("with its tag")
            );
            assert_eq!(mask.restore(&[&text], &text), Ok(vec![text.clone()]));
        }
        assert!(mask.restore(&["[masked-secret:NAME:TAG]"], "").is_ok());
    }
}
