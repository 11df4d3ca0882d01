//! One secret, which some calls contain. As in the server, a call is masked before the machine sees
//! it, and its exact arguments are sealed beside the masked ones.

use berth_machine::Cipher;
use berth_machine::features::placeholders;
use prost::bytes::Bytes;

pub const SECRET: &str = "hunter2";

/// Flips bits, which is enough to keep the secret's text out of the log.
pub struct Key(u8);

/// The key that the drivers have.
pub const KEY: Key = Key(0x80);
/// A key that has been rotated away, so that what it sealed cannot be opened.
pub const LOST_KEY: Key = Key(0x81);

impl Key {
    pub fn scramble(&self, text: &str) -> Vec<u8> {
        text.bytes().map(|byte| byte ^ self.0).collect()
    }
}

impl Cipher for Key {
    fn seal(&self, text: &str) -> Bytes {
        [self.0].into_iter().chain(self.scramble(text)).collect()
    }

    fn open(&self, sealed: &[u8]) -> Option<String> {
        let body = sealed.strip_prefix(&[self.0])?;
        String::from_utf8(body.iter().map(|byte| byte ^ self.0).collect()).ok()
    }
}

pub fn placeholder() -> String {
    placeholders::format("TOKEN", "0123456789ab")
}

pub fn mask(text: &str) -> String {
    text.replace(SECRET, &placeholder())
}

/// Returns the masked text, and the exact text sealed if that differs.
pub fn mask_and_seal(key: &Key, exact: &str) -> (String, Bytes) {
    (mask(exact), if exact.contains(SECRET) { key.seal(exact) } else { Bytes::new() })
}
