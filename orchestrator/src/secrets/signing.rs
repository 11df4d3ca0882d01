//! Webhooks' signing secrets, and their signatures as Standard Webhooks defines them.
//!
//! A secret is sealed with the masking key, so it survives a rotation of the vault key, and a
//! server with no vault key can still have webhooks.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_machine::Cipher;
use ring::hmac;

use super::keyring::{Keyring, random};
use crate::ids::WebhookId;

pub struct SigningSecret(Vec<u8>);

impl SigningSecret {
    pub fn generate() -> Self {
        Self(random::<32>().into())
    }

    /// The form that a receiver is given.
    pub fn reveal(&self) -> String {
        format!("whsec_{}", BASE64_STANDARD.encode(&self.0))
    }

    /// The result opens only for this webhook.
    pub fn seal(&self, keyring: &Keyring, webhook: &WebhookId) -> Vec<u8> {
        keyring.masking().seal(&format!("{webhook}/{}", self.reveal())).into()
    }

    pub fn open(keyring: &Keyring, webhook: &WebhookId, sealed: &[u8]) -> Option<Self> {
        let text = keyring.masking().open(sealed)?;
        BASE64_STANDARD.decode(text.strip_prefix(&format!("{webhook}/whsec_"))?).ok().map(Self)
    }

    /// One entry of the `webhook-signature` header.
    pub fn sign(&self, id: &str, timestamp: i64, body: &str) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.0);
        let tag = hmac::sign(&key, format!("{id}.{timestamp}.{body}").as_bytes());
        format!("v1,{}", BASE64_STANDARD.encode(tag))
    }
}
