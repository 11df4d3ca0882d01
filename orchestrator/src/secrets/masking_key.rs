//! The masking key, which tags placeholders and seals the exact text of masked calls.
//!
//! It is generated once per database and stored there, encrypted with the vault key, so
//! placeholders and sealed events survive a rotation of that key. A server with no vault key has no
//! stored secret to protect, and keeps the masking key unencrypted until it gets one.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_machine::{Cipher, Time};
use bytes::Bytes;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use super::keyring::{VaultKeys, random};
use crate::ids::Tenant;
use crate::store::{self, Label, Sealed, StoredMaskingKey};

type Key = [u8; 32];

pub struct MaskingKeys {
    current: Key,
    /// Keys generated while the vault key for `current` was missing. They are used only to decrypt.
    others: Vec<Key>,
}

impl MaskingKeys {
    pub(super) async fn load(
        vault_keys: &VaultKeys,
        stored: &store::MaskingKeys,
    ) -> store::Result<Self> {
        loop {
            let rows = stored.list().await?;
            let mut keys = Vec::new();
            for row in &rows {
                let Some(key) = unwrap(vault_keys, row) else { continue };
                let renewed = wrap(vault_keys, row.generation, &key);
                if renewed.key_id != row.key_id {
                    stored.reseal(renewed).await?;
                }
                keys.push(key);
            }
            if let Some((current, others)) = keys.split_first() {
                return Ok(Self { current: *current, others: others.to_vec() });
            }
            let generation = rows.last().map_or(1, |last| last.generation + 1);
            stored.add(wrap(vault_keys, generation, &random())).await?;
        }
    }

    /// Each tenant has its own key, so that it cannot test guesses against another's placeholders.
    pub(super) fn tag_key(&self, tenant: &Tenant) -> Key {
        let key = blake3::derive_key("berth masking: tags", &self.current);
        blake3::keyed_hash(&key, tenant.as_bytes()).into()
    }

    /// A hash of a request. It is keyed, because the request may hold a secret.
    pub fn fingerprint(&self, parts: &[&[u8]]) -> String {
        let key = blake3::derive_key("berth masking: fingerprints", &self.current);
        let mut hasher = blake3::Hasher::new_keyed(&key);
        for part in parts {
            hasher.update(blake3::hash(part).as_bytes());
        }
        hasher.finalize().to_string()
    }
}

impl Cipher for MaskingKeys {
    /// The nonce is a keyed hash of the text, since the machine has no randomness.
    fn seal(&self, text: &str) -> Bytes {
        let nonces = blake3::derive_key("berth masking: nonces", &self.current);
        let mut nonce = [0; NONCE_LEN];
        nonce
            .copy_from_slice(&blake3::keyed_hash(&nonces, text.as_bytes()).as_bytes()[..NONCE_LEN]);
        let mut data = text.as_bytes().to_vec();
        cipher(&self.current)
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut data)
            .expect("an event is far below the cipher's limit");
        [&nonce[..], &data].concat().into()
    }

    fn open(&self, sealed: &[u8]) -> Option<String> {
        let (nonce, data) = sealed.split_first_chunk()?;
        [&self.current].into_iter().chain(&self.others).find_map(|key| {
            let (nonce, mut data) = (Nonce::assume_unique_for_key(*nonce), data.to_vec());
            let text = cipher(key).open_in_place(nonce, Aad::empty(), &mut data).ok()?;
            String::from_utf8(text.to_vec()).ok()
        })
    }
}

fn cipher(key: &Key) -> LessSafeKey {
    let key = blake3::derive_key("berth masking: sealing", key);
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key).expect("the key has 32 bytes"))
}

fn wrap(vault_keys: &VaultKeys, generation: i64, key: &Key) -> StoredMaskingKey {
    match vault_keys.seal(label(), &BASE64_STANDARD.encode(key)) {
        Ok(Sealed { key_id, bytes, .. }) => StoredMaskingKey { generation, key_id, sealed: bytes },
        Err(_no_key) => {
            StoredMaskingKey { generation, key_id: String::new(), sealed: key.to_vec() }
        }
    }
}

fn unwrap(vault_keys: &VaultKeys, row: &StoredMaskingKey) -> Option<Key> {
    let StoredMaskingKey { key_id, sealed: mut bytes, .. } = row.clone();
    if !key_id.is_empty() {
        let text = vault_keys.open(&Sealed { label: label(), key_id, bytes }).ok()?;
        bytes = BASE64_STANDARD.decode(text).ok()?;
    }
    bytes.try_into().ok()
}

/// No secret has this label, since none has an empty tenant.
fn label() -> Label {
    Label {
        tenant: "".into(),
        vault: String::new(),
        name: "masking".into(),
        variable: false,
        repository_host: String::new(),
        hosts: Vec::new(),
        update_time: Time(0),
    }
}
