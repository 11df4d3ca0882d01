//! Turns stand-ins back into secrets. The only source is a text that holds the secret already, never
//! a vault, so a stand-in takes no secret anywhere new.

use std::collections::{HashMap, HashSet};

use berth_machine::stand_in;

use super::Mask;
use super::formats::pem;

/// The secrets in some texts, by their stand-ins' tags.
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

    /// Leaves the stand-ins for other secrets as they are.
    pub fn restore(&self, text: &str) -> String {
        let (mut restored, mut copied) = (String::new(), 0);
        for stand_in in stand_in::find(text) {
            if let Some(secret) = self.get(&stand_in) {
                restored.extend([&text[copied..stand_in.range.start], secret]);
                copied = stand_in.range.end;
            }
        }
        restored + &text[copied..]
    }

    fn get(&self, stand_in: &stand_in::StandIn) -> Option<&str> {
        self.0.get(stand_in.tag).filter(|_| stand_in.is_whole()).map(String::as_str)
    }
}

impl Mask {
    /// What `texts` mean in a file that now holds `content`. The error is for the model.
    pub fn restore<const N: usize>(
        &self,
        texts: [&str; N],
        content: &str,
    ) -> Result<[String; N], String> {
        let mut originals = Originals::default();
        originals.add(self, content);
        let literal: HashSet<&str> = stand_in::find(content).map(|it| it.text).collect();
        for stand_in in texts.into_iter().flat_map(stand_in::find) {
            match (originals.get(&stand_in), literal.contains(stand_in.text)) {
                (Some(_), false) | (None, true) => {}
                (None, false) if stand_in.is_whole() => {
                    return Err(format!(
                        "{} is a stand-in for a secret that this file does not hold now. It is \
                         restored only from the file itself, so not once a change has taken the \
                         secret out. Have a command write it from its environment variable or from \
                         where else it is, or ask the user to put it back.",
                        stand_in.text
                    ));
                }
                (None, false) => {
                    return Err(format!(
                        "{} is not a whole stand-in, so it cannot be turned back into its secret. \
                         Read the file, and copy the stand-in exactly, with its tag and brackets.",
                        stand_in.text
                    ));
                }
                (Some(_), true) => {
                    return Err(format!(
                        "the file holds both the text {} and the secret that it stands for, so it \
                         is unclear which you mean. Edit around it, or use a command.",
                        stand_in.text
                    ));
                }
            }
        }
        Ok(texts.map(|text| originals.restore(text)))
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
            assert_eq!(mask(&VALUES).restore([&shown], &file), Ok([file]));
        }
    }

    #[test]
    fn a_stand_in_needs_its_secret_or_its_own_text_in_the_file() {
        let (mask, stand_in) = (mask(&VALUES), masked(&VALUES, "postgres"));
        assert_eq!(mask.restore([&stand_in], &stand_in), Ok([stand_in.clone()]));
        for file in ["", "mysql", &format!("postgres {stand_in}")] {
            assert!(mask.restore([&stand_in], file).is_err(), "{file}");
        }
        for copied_badly in [&stand_in[1..], &stand_in.replace(']', "0]")] {
            assert!(mask.restore([copied_badly], "postgres").is_err(), "{copied_badly}");
        }
        assert!(mask.restore([&stand_in], "").unwrap_err().contains("does not hold now"));
    }

    #[test]
    fn a_stand_in_with_no_tag_is_refused_unless_the_file_has_that_text() {
        let mask = mask(&VALUES);
        for end in ["]", ":]", ":3fa]", ":TAG]", ":...]"] {
            let text = format!("[masked-secret:DB_PASSWORD{end}");
            assert!(mask.restore([&text], "postgres").unwrap_err().contains("with its tag"));
            assert_eq!(mask.restore([&text], &text), Ok([text.clone()]));
        }
        assert!(mask.restore(["[masked-secret:NAME:TAG]"], "").is_ok());
    }
}
